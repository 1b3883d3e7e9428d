#include "ggml-vulkan-ternary.h"

#include "ggml-invariant.h"

namespace {

constexpr uint32_t BLOCK = 128, WORDS = 8, INPUT_BYTES = 2*WORDS*16; // of a block
constexpr uint32_t MAX_COLUMNS   = vk_ternary_pipelines::MAX_COLUMNS;
constexpr uint32_t MAX_GROUPS    = 32768;
constexpr size_t   SCRATCH_BYTES = 32 << 20;
constexpr int64_t  ROW_STEP      = 256; // keeps a part of the result aligned

struct push_constants {
    uint32_t first_block, blocks, rows, first_column, columns;
};

uint32_t rows_at_once(uint32_t columns) { return columns == 1 ? 2 : 4; }

int64_t scratch_rows(const ggml_tensor * weights) {
    return SCRATCH_BYTES/ggml_row_size(GGML_TYPE_Q2_0, weights->ne[0])/ROW_STEP*ROW_STEP;
}

vk_ternary_pipelines & pipelines_of(ggml_backend_vk_context * ctx, const ggml_tensor * weights) {
    return ctx->device->pipelines_ternary[weights->type == GGML_TYPE_PTQ1_0];
}

push_constants shape_of(ggml_backend_vk_context * ctx, const ggml_tensor * dst) {
    const ggml_tensor * weights = dst->src[0];

    return {
        /*.first_block  =*/ uint32_t(get_misalign_bytes(ctx, weights)/ggml_type_size(weights->type)),
        /*.blocks       =*/ uint32_t(weights->ne[0]/BLOCK),
        /*.rows         =*/ uint32_t(weights->ne[1]),
        /*.first_column =*/ 0,
        /*.columns      =*/ uint32_t(ggml_nrows(dst)),
    };
}

// The products of one input share its quantised copy.
vk_subbuffer quantised_input(ggml_backend_vk_context * ctx, vk_context & subctx, const ggml_tensor * dst, const push_constants & pc) {
    vk_pipeline & pipeline = pipelines_of(ctx, dst->src[0]).input;

    const size_t size = size_t(pc.columns)*pc.blocks*INPUT_BYTES;
    if (ctx->prealloc_size_y < size) {
        ctx->prealloc_size_y = size;
        ggml_vk_preallocate_buffers(ctx, subctx);
    }
    const vk_subbuffer inputs = { ctx->prealloc_y, 0, size };

    if (ctx->prealloc_y_last_pipeline_used != pipeline.get() || ctx->prealloc_y_last_tensor_used != dst->src[1]) {
        ggml_pipeline_request_descriptor_sets(ctx, pipeline, 1);
        if (ctx->prealloc_y_need_sync) {
            ggml_vk_sync_buffers(ctx, subctx);
        }
        const vk_subbuffer values = ggml_vk_tensor_subbuffer(ctx, dst->src[1]);
        ggml_vk_dispatch_pipeline(ctx, subctx, pipeline, { values, values, inputs }, pc, { pc.blocks*WORDS, pc.columns, 1 });
        ggml_vk_sync_buffers(ctx, subctx);

        ctx->prealloc_y_last_pipeline_used = pipeline.get();
        ctx->prealloc_y_last_tensor_used   = dst->src[1];
        ctx->prealloc_y_last_k_padded      = false;
    }
    ctx->prealloc_y_need_sync = true;
    return inputs;
}

void mul_mat_narrow(ggml_backend_vk_context * ctx, vk_context & subctx, ggml_tensor * dst) {
    push_constants pc = shape_of(ctx, dst);

    const vk_subbuffer inputs  = quantised_input(ctx, subctx, dst, pc);
    const vk_subbuffer weights = ggml_vk_tensor_subbuffer(ctx, dst->src[0], true);
    const vk_subbuffer results = ggml_vk_tensor_subbuffer(ctx, dst);

    for (; pc.first_column < pc.columns; pc.first_column += MAX_COLUMNS) {
        const uint32_t columns  = std::min(MAX_COLUMNS, pc.columns - pc.first_column);
        const uint32_t groups   = CEIL_DIV(pc.rows, rows_at_once(columns));
        const uint32_t layers   = CEIL_DIV(groups, MAX_GROUPS);
        vk_pipeline &  pipeline = pipelines_of(ctx, dst->src[0]).mul_mat_vec[columns - 1];

        ggml_pipeline_request_descriptor_sets(ctx, pipeline, 1);
        ggml_vk_dispatch_pipeline(ctx, subctx, pipeline, { weights, inputs, results }, pc, { CEIL_DIV(groups, layers), layers, 1 });
    }
}

void mul_mat_wide(ggml_backend_vk_context * ctx, vk_context & subctx, ggml_tensor * dst) {
    const ggml_tensor * weights  = dst->src[0];
    vk_pipeline &       pipeline = pipelines_of(ctx, weights).to_q2_0;

    if (!ctx->ternary_scratch) {
        ctx->ternary_scratch.reset(ggml_backend_buft_alloc_buffer(&ctx->device->buffer_type, SCRATCH_BYTES));
        GGML_ASSERT(ctx->ternary_scratch && "out of device memory");
    }

    ggml_tensor part = {};
    part.type   = GGML_TYPE_Q2_0;
    part.buffer = ctx->ternary_scratch.get();
    part.data   = ggml_backend_buffer_get_base(part.buffer);

    const int64_t step = scratch_rows(weights);
    for (int64_t first = 0; first < weights->ne[1]; first += step) {
        push_constants pc = shape_of(ctx, dst);
        pc.first_block += first*pc.blocks;
        pc.rows = std::min(step, weights->ne[1] - first);

        part.ne[0] = weights->ne[0];
        part.ne[1] = pc.rows;
        part.ne[2] = part.ne[3] = 1;
        part.nb[0] = ggml_type_size(part.type);
        part.nb[1] = ggml_row_size(part.type, part.ne[0]);
        part.nb[2] = part.nb[3] = part.nb[1]*pc.rows;

        ggml_pipeline_request_descriptor_sets(ctx, pipeline, 1);
        ggml_vk_sync_buffers(ctx, subctx); // the last product may still be reading the scratch
        ggml_vk_dispatch_pipeline(ctx, subctx, pipeline,
            { ggml_vk_tensor_subbuffer(ctx, weights, true), ggml_vk_tensor_subbuffer(ctx, &part) }, pc, { pc.rows*pc.blocks*WORDS, 1, 1 });
        ggml_vk_sync_buffers(ctx, subctx);

        ggml_tensor results = ggml_vk_slice(dst, 0, first, pc.rows);
        ggml_vk_mul_mat_q_f16(ctx, subctx, &part, dst->src[1], &results, /*disable_split_k =*/ pc.rows < weights->ne[1]);
    }
}

}  // namespace

std::vector<vk_pipeline_recipe> ggml_vk_ternary_pipelines(vk_device & device) {
    struct shader {
        size_t       size;
        const void * data;
    };
#define SHADERS(name) { { ternary_##name##_pq2_0_len, ternary_##name##_pq2_0_data }, { ternary_##name##_ptq1_0_len, ternary_##name##_ptq1_0_data } }
    const shader input[] = SHADERS(input), to_q2_0[] = SHADERS(to_q2_0), plain[] = SHADERS(mul_mat_vec);

    const shader * mul_mat_vec = plain;
#if defined(GGML_VULKAN_INTEGER_DOT_GLSLC_SUPPORT)
    const shader with_dot[] = SHADERS(mul_mat_vec_dot);
    if (device->integer_dot_product && device->integer_dot_signed) {
        mul_mat_vec = with_dot;
    }
#endif
#undef SHADERS

    std::vector<vk_pipeline_recipe> recipes;
    for (int t = 0; t < 2; ++t) {
        const auto add = [&](vk_pipeline & pipeline, const char * name, const shader * code, uint32_t buffers, uint32_t threads, std::vector<uint32_t> constants) {
            recipes.push_back({ &pipeline, std::string(name) + (t ? "_ptq1_0" : "_pq2_0"), code[t].size, code[t].data, buffers,
                                sizeof(push_constants), { threads, 1, 1 }, std::move(constants) });
        };
        vk_ternary_pipelines & own = device->pipelines_ternary[t];
        add(own.input,   "ternary_input",   input,   3,  64, {});
        add(own.to_q2_0, "ternary_to_q2_0", to_q2_0, 2, 128, {});
        for (uint32_t columns = 1; columns <= MAX_COLUMNS; ++columns) {
            add(own.mul_mat_vec[columns - 1], "ternary_product", mul_mat_vec, 3, 1, { columns, rows_at_once(columns) });
        }
    }
    return recipes;
}

bool ggml_vk_is_ternary(const ggml_tensor * node) {
    return node->op == GGML_OP_MUL_MAT && (node->src[0]->type == GGML_TYPE_PTQ1_0 || node->src[0]->type == GGML_TYPE_PQ2_0);
}

bool ggml_vk_ternary_supports(const ggml_tensor * node) {
    const ggml_tensor * weights = node->src[0];
    const ggml_tensor * input   = node->src[1];
    const ggml_prec     wanted  = ggml_prec_get_src(node, 1);

    return ggml_is_matrix(weights) && ggml_is_contiguous(weights) && scratch_rows(weights) > 0 &&
           input->type == GGML_TYPE_F32 && ggml_is_contiguous(input) && node->type == GGML_TYPE_F32 && ggml_is_contiguous(node) &&
           wanted != GGML_PREC_BF16 && wanted != GGML_PREC_F32;
}

void ggml_vk_ternary_mul_mat(ggml_backend_vk_context * ctx, vk_context & subctx, ggml_tensor * dst) {
    const int64_t columns = ggml_nrows(dst);

    (columns <= MAX_COLUMNS || ggml_invariant_width(columns) ? mul_mat_narrow : mul_mat_wide)(ctx, subctx, dst);
}
