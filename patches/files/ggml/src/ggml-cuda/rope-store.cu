// Upstream fuses K's RoPE with its store only where their addresses allow, so the invariant mode cannot use
// that. Here the one result outside the cache is Q's, which is allocated while K and V are still needed.

#include "ggml-invariant.h"
#include "ggml-node-run.h"
#include "rope-store.cuh"

#define ROPE_STORE_THREADS 128

// strides are in elements
struct rope_store_part {
    const float *   src;
    void *          dst;
    const int64_t * cells; // each token's row of the cache
    int64_t         head_stride, token_stride, dst_stride;
    int             n_values;
};

struct rope_store_args {
    rope_store_part q, k, v;
    const int32_t * positions;
    const float *   freq_factors; // optional
    float           theta_scale, freq_scale, magnitude;
    int             head_size, n_dims;
    bool            neox;
};

// A thread takes a pair of values; blockIdx.y is the token, and blockIdx.z picks Q, K or V.
static __global__ void __launch_bounds__(ROPE_STORE_THREADS) rope_store(const rope_store_args a) {
    ggml_cuda_pdl_lc();

    const rope_store_part part = blockIdx.z == 0 ? a.q : blockIdx.z == 1 ? a.k : a.v;
    const int  token   = blockIdx.y;
    const int  index   = 2*(blockIdx.x*ROPE_STORE_THREADS + threadIdx.x);
    const int  head    = index/a.head_size;
    const int  pair    = index%a.head_size/2;
    const bool rotated = blockIdx.z < 2 && 2*pair < a.n_dims;
    const int  first   = rotated && a.neox ? pair : 2*pair;
    const int  second  = first + (rotated && a.neox ? a.n_dims/2 : 1);

    ggml_cuda_pdl_sync();
    if (index >= part.n_values) {
        return;
    }

    const float * src = part.src + token*part.token_stride + head*part.head_stride;
    const int64_t at  = (part.cells ? part.cells[token] : token)*part.dst_stride + head*a.head_size;
    float2 x = make_float2(src[first], src[second]);
    if (rotated) {
        const float theta = a.freq_scale*(a.positions[token]*powf(a.theta_scale, pair)/(a.freq_factors ? a.freq_factors[pair] : 1.0f));
        const float c     = cosf(theta)*a.magnitude;
        const float s     = sinf(theta)*a.magnitude;
        x = make_float2(x.x*c - x.y*s, x.x*s + x.y*c);
    }
    if (part.cells) {
        ((half *) part.dst)[at + first]  = __float2half(x.x);
        ((half *) part.dst)[at + second] = __float2half(x.y);
    } else {
        ((float *) part.dst)[at + first]  = x.x;
        ((float *) part.dst)[at + second] = x.y;
    }
}

static bool is_simple_rope(const ggml_tensor * t) {
    if (t->op != GGML_OP_ROPE) {
        return false;
    }
    const int mode = ggml_get_op_params_i32(t, 2);
    return (mode == GGML_ROPE_TYPE_NORMAL || mode == GGML_ROPE_TYPE_NEOX) &&
        ggml_get_op_params_f32(t, 7) == 0.0f && ggml_get_op_params_i32(t, 15) == 0 && // YaRN, offset
        t->type == GGML_TYPE_F32 && t->src[0]->type == GGML_TYPE_F32 && t->src[0]->nb[0] == sizeof(float) && !t->view_src &&
        t->ne[0] % 2 == 0 && t->ne[3] == 1 && ggml_invariant_width(t->ne[2]);
}

// one row for each token, of whole heads
static bool is_store(const ggml_tensor * t, const ggml_tensor * rope) {
    if (t->op != GGML_OP_SET_ROWS) {
        return false;
    }
    const ggml_tensor * rows  = t->src[0];
    const ggml_tensor * cells = t->src[1];
    return t->type == GGML_TYPE_F16 && ggml_node_run::storage(t)->op == GGML_OP_NONE &&
        rows->type == GGML_TYPE_F32 && ggml_is_matrix(rows) && rows->nb[0] == sizeof(float) &&
        rows->ne[0] % rope->ne[0] == 0 && rows->ne[1] == rope->ne[2] && cells->type == GGML_TYPE_I64 && ggml_is_contiguous(cells);
}

static rope_store_part part_of(const ggml_tensor * rope) {
    const ggml_tensor * src = rope->src[0];
    const int n_values = rope->ne[0]*rope->ne[1];
    return { (const float *) src->data, rope->data, nullptr, (int64_t) (src->nb[1]/sizeof(float)), (int64_t) (src->nb[2]/sizeof(float)), n_values, n_values };
}

static rope_store_part stored(rope_store_part part, const ggml_tensor * store) {
    part.dst        = store->data;
    part.cells      = (const int64_t *) store->src[1]->data;
    part.dst_stride = store->nb[1]/sizeof(half);
    return part;
}

int ggml_cuda_try_fuse_rope_store(ggml_backend_cuda_context & ctx, const ggml_cgraph * cgraph, int node_idx) {
    ggml_node_run run(cgraph, node_idx);

    const ggml_tensor * first = run.take_if(is_simple_rope);
    if (!first) {
        return 0;
    }
    const ggml_tensor * second = run.take_if([&](const ggml_tensor * t) {
        return is_simple_rope(t) && !run.makes(t->src[0]) &&
            t->ne[0] == first->ne[0] && t->src[1] == first->src[1] && t->src[2] == first->src[2] &&
            memcmp(t->op_params, first->op_params, sizeof(t->op_params)) == 0;
    });
    const ggml_tensor * q = second ? first  : nullptr;
    const ggml_tensor * k = second ? second : first;

    const ggml_tensor * store_k = run.take_if([&](const ggml_tensor * t) {
        return is_store(t, k) && run.storage(t->src[0]) == k && ggml_is_contiguous(t->src[0]) && ggml_nelements(t->src[0]) == ggml_nelements(k);
    });
    const ggml_tensor * store_v = !store_k ? nullptr : run.take_if([&](const ggml_tensor * t) {
        return is_store(t, k) && !run.makes(t->src[0]) && run.storage(t) != run.storage(store_k);
    });
    if (!store_v || !run.needs_only({ q })) {
        return 0;
    }
    const ggml_tensor * v = store_v->src[0];

    rope_store_args a = {};
    a.q            = q ? part_of(q) : rope_store_part{};
    a.k            = stored(part_of(k), store_k);
    a.v            = stored({ (const float *) v->data, nullptr, nullptr, k->ne[0], (int64_t) (v->nb[1]/sizeof(float)), 0, (int) v->ne[0] }, store_v);
    a.positions    = (const int32_t *) k->src[1]->data;
    a.freq_factors = k->src[2] ? (const float *) k->src[2]->data : nullptr;
    a.head_size    = k->ne[0];
    a.n_dims       = ggml_get_op_params_i32(k, 1);
    a.neox         = ggml_get_op_params_i32(k, 2) == GGML_ROPE_TYPE_NEOX;
    a.theta_scale  = powf(ggml_get_op_params_f32(k, 5), -2.0f/a.n_dims);
    a.freq_scale   = ggml_get_op_params_f32(k, 6);
    a.magnitude    = ggml_get_op_params_f32(k, 8);

    const int  pairs = std::max({ a.q.n_values, a.k.n_values, a.v.n_values })/2;
    const dim3 grid((pairs + ROPE_STORE_THREADS - 1)/ROPE_STORE_THREADS, k->ne[2], 3);
    ggml_cuda_kernel_launch(rope_store, { grid, dim3(ROPE_STORE_THREADS), 0, ctx.stream() }, a);
    return run.end - 1 - node_idx;
}
