#include "ggml-vulkan-invariant.h"

namespace {

bool steps_evenly(const ggml_backend_vk_context * ctx, std::initializer_list<size_t> steps) {
    const size_t alignment = ctx->device->properties.limits.minStorageBufferOffsetAlignment;

    return std::all_of(steps.begin(), steps.end(), [&](size_t step) { return step%alignment == 0; });
}

void mul_mat_vec(ggml_backend_vk_context * ctx, vk_context & subctx, ggml_tensor * dst) {
    ggml_cgraph graph = {};
    graph.n_nodes = 1;
    graph.nodes   = &dst;
    ggml_vk_mul_mat_vec_q_f16(ctx, subctx, &graph, 0, false);
}

}  // namespace

bool ggml_vk_invariant_mul_mat(ggml_backend_vk_context * ctx, vk_context & subctx, ggml_tensor * dst) {
    constexpr int64_t STEP = mul_mat_vec_max_cols;

    const ggml_tensor * weights = dst->src[0];
    const ggml_tensor * input   = dst->src[1];
    const int64_t       columns = ggml_nrows(dst);

    if (!ggml_invariant_width(columns) || ctx->num_additional_fused_ops || !ggml_is_matrix(weights) || !ggml_is_contiguous(weights) ||
            input->type != GGML_TYPE_F32 || !ggml_is_contiguous(input) || !ggml_is_contiguous(dst)) {
        return false;
    }
    if (columns <= STEP && ggml_is_matrix(dst)) {
        mul_mat_vec(ctx, subctx, dst);
        return true;
    }
    if (columns > STEP && !steps_evenly(ctx, { STEP*input->ne[0]*sizeof(float), STEP*dst->ne[0]*sizeof(float) })) {
        return false;
    }
    for (int64_t first = 0; first < columns; first += STEP) {
        ggml_tensor some    = ggml_vk_rows(input, first, std::min(STEP, columns - first));
        ggml_tensor results = ggml_vk_rows(dst, first, some.ne[1]);
        results.src[1] = &some;
        mul_mat_vec(ctx, subctx, &results);
        ctx->prealloc_y_last_tensor_used = nullptr; // the next part will have the same address
    }
    return true;
}

bool ggml_vk_invariant_flash_attn(ggml_backend_vk_context * ctx, vk_context & subctx, const ggml_tensor * q, const ggml_tensor * k,
                                  const ggml_tensor * v, const ggml_tensor * mask, const ggml_tensor * sinks, const ggml_tensor * dst) {
    // Up to 8 tokens get a workgroup each if their heads are grouped. If not, they come back here.
    const int64_t tokens = q->ne[1];
    const int64_t step   = tokens > 8 ? 8 : 1;

    if (tokens == 1 || !ggml_invariant_width(tokens) || !mask || mask->ne[2] != 1) {
        return false;
    }
    if (!steps_evenly(ctx, { step*q->nb[1], step*mask->nb[1], step*dst->nb[2], q->nb[3], mask->nb[3], dst->nb[3] })) {
        return false;
    }
    for (int64_t s = 0; s < q->ne[3]; ++s) {
        const auto of_sequence = [&](const ggml_tensor * t) { return ggml_vk_slice(t, 3, s*t->ne[3]/q->ne[3], 1); };

        const ggml_tensor all_q = of_sequence(q), keys = of_sequence(k), values = of_sequence(v);
        const ggml_tensor all_mask = ggml_vk_slice(mask, 3, s%mask->ne[3], 1), all_results = of_sequence(dst);

        for (int64_t first = 0; first < tokens; first += step) {
            const int64_t     count   = std::min(step, tokens - first);
            const ggml_tensor queries = ggml_vk_slice(&all_q, 1, first, count);
            const ggml_tensor seen    = ggml_vk_slice(&all_mask, 1, first, count);
            ggml_tensor       results = ggml_vk_slice(&all_results, 2, first, count);
            ggml_vk_flash_attn(ctx, subctx, &queries, &keys, &values, &seen, sinks, &results);
        }
    }
    return true;
}
