#include "ggml-vulkan-delta-step.h"

namespace {

constexpr uint32_t BUFFERS     = 12;
constexpr uint32_t TOKENS      = 8;  // to a workgroup of the convolution
constexpr uint32_t COLUMNS     = 16; // of a state, to a workgroup of the recurrence
constexpr uint32_t COPY_GROUPS = 256;

struct columns {
    uint32_t first, stride;
};

struct push_constants {
    columns  qkv, alpha, beta;
    uint32_t first_pair;
    int32_t  k_heads, v_heads, channels, n_tokens, n_seqs, n_settled, capacity;
    int32_t  entry_keys, entry_deltas, entry_decays, entry_size;
    uint32_t scratch;
    float    eps;
};

push_constants constants_of(ggml_backend_vk_context * ctx, const ggml_tensor * node, const ggml_delta_layout & l) {
    const auto columns_of = [&](ggml_delta_src src, int dim) {
        const ggml_tensor * t = node->src[src];
        return t ? columns{ uint32_t(get_misalign_bytes(ctx, t)/sizeof(float)), uint32_t(t->nb[dim]/sizeof(float)) } : columns{};
    };
    return {
        columns_of(GGML_DELTA_SRC_QKV, 1), columns_of(GGML_DELTA_SRC_ALPHA, 1), columns_of(GGML_DELTA_SRC_BETA, 2),
        uint32_t(get_misalign_bytes(ctx, node->src[GGML_DELTA_SRC_PLAN])/sizeof(int32_t)),
        l.k_heads, l.v_heads, l.channels, l.n_tokens, l.n_seqs, l.n_settled, l.capacity,
        l.entry_keys, l.entry_deltas, l.entry_decays, l.entry_size, uint32_t(l.scratch), l.eps,
    };
}

// for the keys and decays of the entries that are replayed
vk_subbuffer room_to_keep(ggml_backend_vk_context * ctx, vk_context & subctx, const ggml_delta_layout & l) {
    const size_t entries = std::max(1, l.n_seqs*l.capacity);
    const size_t size    = entries*(l.k_heads*GGML_DELTA_HEAD + l.entry_size - l.entry_decays)*sizeof(float);

    if (ctx->prealloc_size_x < size) {
        ctx->prealloc_size_x = size;
        ggml_vk_preallocate_buffers(ctx, subctx);
    }
    if (ctx->prealloc_x_need_sync) {
        ggml_vk_sync_buffers(ctx, subctx);
    }
    return { ctx->prealloc_x, 0, size };
}

}  // namespace

std::vector<vk_pipeline_recipe> ggml_vk_delta_step_pipelines(vk_device & device) {
#define RECIPE(job) vk_pipeline_recipe{ &device->pipeline_delta_step_##job, "delta_step_" #job, delta_step_##job##_len, delta_step_##job##_data, \
                                        BUFFERS, sizeof(push_constants), { 1, 1, 1 }, {} }
    return { RECIPE(copy), RECIPE(convolve), RECIPE(recur) };
#undef RECIPE
}

void ggml_vk_delta_step(ggml_backend_vk_context * ctx, vk_context & subctx, const ggml_tensor * node) {
    const ggml_delta_layout l    = ggml_delta_step_layout(node);
    const push_constants    pc   = constants_of(ctx, node, l);
    const vk_subbuffer      kept = room_to_keep(ctx, subctx, l);
    const vk_subbuffer      dst  = ggml_vk_tensor_subbuffer(ctx, node);

    // the shaders do not touch what a step lacks
    const auto whole = [&](ggml_delta_src src) { return node->src[src] ? ggml_vk_tensor_subbuffer(ctx, node->src[src])       : dst; };
    const auto view  = [&](ggml_delta_src src) { return node->src[src] ? ggml_vk_tensor_subbuffer(ctx, node->src[src], true) : dst; };

    const auto dispatch = [&](vk_pipeline & pipeline, uint32_t x, uint32_t y, uint32_t z) {
        ggml_pipeline_request_descriptor_sets(ctx, pipeline, 1);
        ggml_vk_dispatch_pipeline(ctx, subctx, pipeline, {
            whole(GGML_DELTA_SRC_CONV), whole(GGML_DELTA_SRC_STATE), view(GGML_DELTA_SRC_PLAN), whole(GGML_DELTA_SRC_RECORD),
            view(GGML_DELTA_SRC_QKV),   view(GGML_DELTA_SRC_ALPHA),  view(GGML_DELTA_SRC_BETA),
            whole(GGML_DELTA_SRC_TAPS), whole(GGML_DELTA_SRC_BIAS),  whole(GGML_DELTA_SRC_RATE), dst, kept }, pc, { x, y, z });
    };

    if (l.n_copies > 0) {
        dispatch(ctx->device->pipeline_delta_step_copy, COPY_GROUPS, 1, l.n_copies);
        ggml_vk_sync_buffers(ctx, subctx);
    }
    dispatch(ctx->device->pipeline_delta_step_convolve, l.channels/GGML_DELTA_HEAD, std::max(1u, CEIL_DIV(l.n_tokens, TOKENS)), l.n_seqs);
    ggml_vk_sync_buffers(ctx, subctx);
    dispatch(ctx->device->pipeline_delta_step_recur, GGML_DELTA_HEAD/COLUMNS, l.v_heads, l.n_seqs);

    ctx->prealloc_x_need_sync = true;
    for (ggml_delta_src cache : { GGML_DELTA_SRC_CONV, GGML_DELTA_SRC_STATE, GGML_DELTA_SRC_RECORD }) {
        if (node->src[cache]) {
            ctx->unsynced_nodes_written.push_back(node->src[cache]);
        }
    }
}
