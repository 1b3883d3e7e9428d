#include "ggml-delta-step.h"
#include "ggml-impl.h"

#include <algorithm>

namespace {

constexpr int32_t TAG = 0x44535450;

struct op_params {
    ggml_custom_op_params custom;
    int32_t               tag;
    int32_t               n_tokens;
    int32_t               n_seqs;
    float                 eps;
};

op_params params_of(const ggml_tensor * node) {
    op_params params;
    memcpy(&params, node->op_params, sizeof(params));
    return params;
}

int64_t channels_of(const ggml_tensor * conv) {
    return conv->ne[0]/(GGML_DELTA_TAPS - 1);
}

int64_t v_heads_of(const ggml_tensor * state) {
    return state->ne[0]/(GGML_DELTA_HEAD*GGML_DELTA_HEAD);
}

bool is_dense(const ggml_tensor * t, int64_t ne0, int64_t ne1 = 1, int64_t ne2 = 1) {
    return t->type == GGML_TYPE_F32 && ggml_is_contiguous(t) && t->ne[0] == ne0 && t->ne[1] == ne1 && t->ne[2] == ne2 && t->ne[3] == 1;
}

// from dimension `first` on: adjacent values, then tokens and sequences as equally spaced columns
bool has_columns(const ggml_tensor * t, int first, int64_t n_values, int64_t n_tokens, int64_t n_seqs) {
    const int64_t * ne = t->ne + first;
    const size_t  * nb = t->nb + first;
    return t->type == GGML_TYPE_F32 && ne[0] == n_values && ne[1] == n_tokens && ne[2] == n_seqs &&
        ggml_nelements(t) == n_values*n_tokens*n_seqs && nb[0] == sizeof(float) && nb[2] == n_tokens*nb[1];
}

ggml_tensor * new_node(ggml_context * ctx, const ggml_delta_caches & caches, ggml_tensor * plan, int64_t n_tokens, int64_t n_seqs, float eps) {
    const int64_t channels = channels_of(caches.conv);
    const int64_t v_heads  = v_heads_of(caches.state);
    const int64_t k_heads  = (channels/GGML_DELTA_HEAD - v_heads)/2;
    const int64_t n_rows   = caches.state->ne[1];

    GGML_ASSERT(k_heads > 0 && v_heads >= k_heads && v_heads % k_heads == 0);
    GGML_ASSERT(is_dense(caches.conv, (GGML_DELTA_TAPS - 1)*(2*k_heads + v_heads)*GGML_DELTA_HEAD, n_rows));
    GGML_ASSERT(is_dense(caches.state, GGML_DELTA_HEAD*GGML_DELTA_HEAD*v_heads, n_rows));
    GGML_ASSERT(!caches.record || is_dense(caches.record, ggml_delta_entry_size(k_heads, v_heads), caches.record->ne[1], n_rows));
    GGML_ASSERT(plan->type == GGML_TYPE_I32 && ggml_is_vector(plan) && plan->ne[0] % 2 == 0 && plan->ne[0] >= 2*n_seqs);

    // an empty node would be skipped
    const int64_t size = std::max<int64_t>(1, (v_heads*GGML_DELTA_HEAD + channels)*n_tokens*n_seqs);

    ggml_tensor * node = ggml_new_tensor_1d(ctx, GGML_TYPE_F32, size);
    node->op                         = GGML_OP_CUSTOM;
    node->src[GGML_DELTA_SRC_CONV]   = caches.conv;
    node->src[GGML_DELTA_SRC_STATE]  = caches.state;
    node->src[GGML_DELTA_SRC_PLAN]   = plan;
    node->src[GGML_DELTA_SRC_RECORD] = caches.record;

    op_params params = {}; // backends compare the padding too
    params.custom.n_tasks = GGML_N_TASKS_MAX;
    params.tag            = TAG;
    params.n_tokens       = n_tokens;
    params.n_seqs         = n_seqs;
    params.eps            = eps;
    ggml_set_op_params(node, &params, sizeof(params));
    return node;
}

} // namespace

int64_t ggml_delta_entry_size(int64_t k_heads, int64_t v_heads) {
    return (3*k_heads + 2*v_heads)*GGML_DELTA_HEAD + GGML_PAD(v_heads, 4);
}

ggml_tensor * ggml_delta_step(ggml_context * ctx, ggml_delta_caches caches, ggml_tensor * plan, ggml_delta_inputs inputs) {
    const int64_t channels = channels_of(caches.conv);
    const int64_t v_heads  = v_heads_of(caches.state);
    const int64_t n_tokens = inputs.qkv->ne[1];
    const int64_t n_seqs   = inputs.qkv->ne[2];

    GGML_ASSERT(has_columns(inputs.qkv,   0, channels, n_tokens, n_seqs));
    GGML_ASSERT(has_columns(inputs.alpha, 0, v_heads,  n_tokens, n_seqs));
    GGML_ASSERT(has_columns(inputs.beta,  1, v_heads,  n_tokens, n_seqs));
    GGML_ASSERT(is_dense(inputs.taps, GGML_DELTA_TAPS, channels) && is_dense(inputs.bias, v_heads) && is_dense(inputs.rate, v_heads));

    ggml_tensor * node = new_node(ctx, caches, plan, n_tokens, n_seqs, inputs.eps);
    node->src[GGML_DELTA_SRC_QKV]   = inputs.qkv;
    node->src[GGML_DELTA_SRC_ALPHA] = inputs.alpha;
    node->src[GGML_DELTA_SRC_BETA]  = inputs.beta;
    node->src[GGML_DELTA_SRC_TAPS]  = inputs.taps;
    node->src[GGML_DELTA_SRC_BIAS]  = inputs.bias;
    node->src[GGML_DELTA_SRC_RATE]  = inputs.rate;

    const size_t head = GGML_DELTA_HEAD*sizeof(float);
    return ggml_view_4d(ctx, node, GGML_DELTA_HEAD, v_heads, n_tokens, n_seqs, head, head*v_heads, head*v_heads*n_tokens, 0);
}

ggml_tensor * ggml_delta_settle(ggml_context * ctx, ggml_delta_caches caches, ggml_tensor * plan, int64_t n_seqs) {
    return new_node(ctx, caches, plan, 0, n_seqs, 0.0f);
}

bool ggml_is_delta_step(const ggml_tensor * node) {
    return node->op == GGML_OP_CUSTOM && params_of(node).tag == TAG;
}

ggml_delta_layout ggml_delta_step_layout(const ggml_tensor * node) {
    const op_params     params = params_of(node);
    const ggml_tensor * record = node->src[GGML_DELTA_SRC_RECORD];

    ggml_delta_layout l = {};
    l.channels     = channels_of(node->src[GGML_DELTA_SRC_CONV]);
    l.v_heads      = v_heads_of(node->src[GGML_DELTA_SRC_STATE]);
    l.k_heads      = (l.channels/GGML_DELTA_HEAD - l.v_heads)/2;
    l.n_tokens     = params.n_tokens;
    l.n_seqs       = params.n_seqs;
    l.n_copies     = node->src[GGML_DELTA_SRC_PLAN]->ne[0]/2 - l.n_seqs;
    l.capacity     = record ? record->ne[1] : 0;
    l.n_settled    = l.n_tokens <= l.capacity + 1 ? std::min(l.n_tokens, 1) : l.n_tokens;
    l.entry_keys   = l.channels;
    l.entry_deltas = l.entry_keys   + l.k_heads*GGML_DELTA_HEAD;
    l.entry_decays = l.entry_deltas + l.v_heads*GGML_DELTA_HEAD;
    l.entry_size   = ggml_delta_entry_size(l.k_heads, l.v_heads);
    l.scratch      = (int64_t) l.v_heads*GGML_DELTA_HEAD*l.n_tokens*l.n_seqs;
    l.eps          = params.eps;
    return l;
}
