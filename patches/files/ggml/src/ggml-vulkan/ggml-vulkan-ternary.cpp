#include "ggml-vulkan-ternary.h"

#include "ggml-invariant.h"

namespace {

constexpr uint32_t BLOCK = 128, WORDS = 8, INPUT_BYTES = 2*WORDS*16; // of a block
constexpr uint32_t MAX_COLUMNS   = vk_ternary_pipelines::MAX_COLUMNS;
constexpr uint32_t MAX_GROUPS    = 32768;
constexpr uint32_t WIDEST_TILE   = 256; // of the matrix kernels, which read whole tiles of columns

struct push_constants {
    uint32_t first_block, blocks, rows, first_column;
    int32_t  first_residual;
};

// Places and sizes are in quads of floats.
struct input_constants {
    struct operand {
        uint32_t first, run, run_stride, col_stride;
    } a, b;

    uint32_t prologue, blocks, first_weight;
    float    eps;
    uint32_t keeps_normed, head_groups;
    int32_t  first_sign;
    uint32_t hadamard, as_halves;
};

uint32_t rows_at_once(uint32_t columns) { return columns == 1 ? 2 : 4; }

vk_ternary_pipelines & pipelines_of(ggml_backend_vk_context * ctx, const ggml_tensor * weights) {
    return ctx->device->pipelines_ternary[weights->type == GGML_TYPE_PTQ1_0];
}

push_constants shape_of(ggml_backend_vk_context * ctx, const ggml_tensor * dst) {
    const ggml_tensor * weights = dst->src[0];

    return {
        /*.first_block    =*/ uint32_t(get_misalign_bytes(ctx, weights)/ggml_type_size(weights->type)),
        /*.blocks         =*/ uint32_t(weights->ne[0]/BLOCK),
        /*.rows           =*/ uint32_t(weights->ne[1]),
        /*.first_column   =*/ 0,
        /*.first_residual =*/ -1,
    };
}

vk_subbuffer room_for_input(ggml_backend_vk_context * ctx, vk_context & subctx, const ggml_tensor * mm) {
    const int64_t columns = ggml_nrows(mm);
    const size_t  size    = ggml_vk_ternary_is_narrow(columns) ? columns*mm->src[1]->ne[0]/BLOCK*INPUT_BYTES :
                                                                 GGML_PAD(columns, WIDEST_TILE)*mm->src[1]->ne[0]*sizeof(ggml_fp16_t);
    if (ctx->prealloc_size_y < size) {
        ctx->prealloc_size_y = size;
        ggml_vk_preallocate_buffers(ctx, subctx);
    }
    return { ctx->prealloc_y, 0, size };
}

// the tensors that the input of `mm` is made from and kept in, of which all but the first may be missing
struct input_tensors {
    const ggml_tensor * a, * b, * norm_weight, * signs, * normed;
};

void make_input(ggml_backend_vk_context * ctx, vk_context & subctx, const ggml_tensor * mm, const input_tensors & t, const input_constants & pc,
                const vk_subbuffer & inputs) {
    vk_pipeline & pipeline = pipelines_of(ctx, mm->src[0]).input;

    const auto of = [&](const ggml_tensor * tensor) { return tensor ? ggml_vk_tensor_subbuffer(ctx, tensor, true) : inputs; };

    ggml_pipeline_request_descriptor_sets(ctx, pipeline, 1);
    if (ctx->prealloc_y_need_sync) {
        ggml_vk_sync_buffers(ctx, subctx);
    }
    ggml_vk_dispatch_pipeline(ctx, subctx, pipeline, { inputs, inputs, of(t.a), of(t.b), of(t.norm_weight), of(t.signs), of(t.normed) }, pc,
                              { pc.blocks*BLOCK, uint32_t(ggml_nrows(mm)), 1 });
    ggml_vk_sync_buffers(ctx, subctx);

    ctx->prealloc_y_last_pipeline_used = pipeline.get();
    ctx->prealloc_y_last_tensor_used   = mm->src[1];
    ctx->prealloc_y_last_k_padded      = false;
}

uint32_t first_quad(ggml_backend_vk_context * ctx, const ggml_tensor * t) {
    return t ? get_misalign_bytes(ctx, t)/(4*sizeof(float)) : 0;
}

// writes the product `mm`, plus any residual, to `dst`
void multiply(ggml_backend_vk_context * ctx, vk_context & subctx, const ggml_tensor * mm, const vk_subbuffer & inputs,
              const ggml_tensor * residual, const ggml_tensor * dst) {
    push_constants pc = shape_of(ctx, mm);
    if (residual) {
        pc.first_residual = get_misalign_bytes(ctx, residual)/sizeof(float);
    }
    const vk_subbuffer weights = ggml_vk_tensor_subbuffer(ctx, mm->src[0], true);
    const vk_subbuffer results = ggml_vk_tensor_subbuffer(ctx, dst);
    const vk_subbuffer added   = residual ? ggml_vk_tensor_subbuffer(ctx, residual, true) : inputs;

    for (const uint32_t all = ggml_nrows(mm); pc.first_column < all; pc.first_column += MAX_COLUMNS) {
        const uint32_t columns  = std::min(MAX_COLUMNS, all - pc.first_column);
        const uint32_t groups   = CEIL_DIV(pc.rows, rows_at_once(columns));
        const uint32_t layers   = CEIL_DIV(groups, MAX_GROUPS);
        vk_pipeline &  pipeline = pipelines_of(ctx, mm->src[0]).mul_mat_vec[columns - 1];

        ggml_pipeline_request_descriptor_sets(ctx, pipeline, 1);
        ggml_vk_dispatch_pipeline(ctx, subctx, pipeline, { weights, inputs, results, added }, pc, { CEIL_DIV(groups, layers), layers, 1 });
    }
    ctx->prealloc_y_need_sync = true;
}

// The products of one input share its quantised copy.
void mul_mat_narrow(ggml_backend_vk_context * ctx, vk_context & subctx, ggml_tensor * dst) {
    const ggml_tensor * values = dst->src[1];
    const vk_subbuffer  inputs = room_for_input(ctx, subctx, dst);

    if (ctx->prealloc_y_last_pipeline_used != pipelines_of(ctx, dst->src[0]).input.get() || ctx->prealloc_y_last_tensor_used != values) {
        const uint32_t quads = values->ne[0]/4;

        input_constants pc = {};
        pc.a          = { first_quad(ctx, values), quads, 0, quads };
        pc.blocks     = values->ne[0]/BLOCK;
        pc.first_sign = -1;
        make_input(ctx, subctx, dst, { values, nullptr, nullptr, nullptr, nullptr }, pc, inputs);
    }
    multiply(ctx, subctx, dst, inputs, nullptr, dst);
}

// Upstream's matrix kernels. They take an input's halves from where the last product left them, as `is_staged` claims.
void mul_mat_wide(ggml_backend_vk_context * ctx, vk_context & subctx, const ggml_tensor * mm, bool is_staged) {
    const ggml_tensor input   = ggml_vk_rows(mm->src[1], 0, ggml_nrows(mm));
    ggml_tensor       results = ggml_vk_rows(mm, 0, ggml_nrows(mm));

    if (is_staged) {
        ctx->prealloc_y_last_pipeline_used = ggml_vk_get_cpy_pipeline(ctx, &input, nullptr, GGML_TYPE_F16).get();
    }
    ctx->prealloc_y_last_tensor_used = is_staged || ctx->prealloc_y_last_tensor_used == mm->src[1] ? &input : nullptr;

    ggml_vk_mul_mat_q_f16(ctx, subctx, mm->src[0], &input, &results, /*disable_split_k =*/ false);

    if (ctx->prealloc_y_last_tensor_used) {
        ctx->prealloc_y_last_tensor_used = mm->src[1];
    }
}

}  // namespace

std::vector<vk_pipeline_recipe> ggml_vk_ternary_pipelines(vk_device & device) {
    struct shader {
        size_t       size;
        const void * data;
    };
#define SHADERS(name) { { ternary_##name##_pq2_0_len, ternary_##name##_pq2_0_data }, { ternary_##name##_ptq1_0_len, ternary_##name##_ptq1_0_data } }
    const shader input[] = SHADERS(input), plain[] = SHADERS(mul_mat_vec);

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
        const auto add = [&](vk_pipeline & pipeline, const char * name, const shader * code, uint32_t buffers, uint32_t pushed, uint32_t step,
                             std::vector<uint32_t> constants) {
            recipes.push_back({ &pipeline, std::string(name) + (t ? "_ptq1_0" : "_pq2_0"), code[t].size, code[t].data, buffers,
                                pushed, { step, 1, 1 }, std::move(constants) });
        };
        vk_ternary_pipelines & own = device->pipelines_ternary[t];
        add(own.input, "ternary_input", input, 7, sizeof(input_constants), GGML_VK_TERNARY_SPAN, {});
        for (uint32_t columns = 1; columns <= MAX_COLUMNS; ++columns) {
            add(own.mul_mat_vec[columns - 1], "ternary_product", mul_mat_vec, 4, sizeof(push_constants), 1, { columns, rows_at_once(columns) });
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

    return ggml_is_matrix(weights) && ggml_is_contiguous(weights) &&
           input->type == GGML_TYPE_F32 && ggml_is_contiguous(input) && input->view_offs % (4*sizeof(float)) == 0 &&
           node->type == GGML_TYPE_F32 && ggml_is_contiguous(node) && wanted != GGML_PREC_BF16 && wanted != GGML_PREC_F32;
}

bool ggml_vk_ternary_is_narrow(int64_t columns) {
    return columns <= MAX_COLUMNS || ggml_invariant_width(columns);
}

void ggml_vk_ternary_mul_mat(ggml_backend_vk_context * ctx, vk_context & subctx, ggml_tensor * dst) {
    ggml_vk_ternary_is_narrow(ggml_nrows(dst)) ? mul_mat_narrow(ctx, subctx, dst) : mul_mat_wide(ctx, subctx, dst, false);
}

void ggml_vk_ternary_run(ggml_backend_vk_context * ctx, vk_context & subctx, const ggml_ternary_run & run) {
    const auto of = [&](const ggml_ternary_run::operand & o) {
        return input_constants::operand{ first_quad(ctx, o.tensor), uint32_t(o.run/4), uint32_t(o.run_stride/4), uint32_t(o.col_stride/4) };
    };
    const ggml_tensor * normed = run.results.back() == run.normed ? run.normed : nullptr;
    const bool          wide   = !ggml_vk_ternary_is_narrow(run.n_cols);

    const input_constants pc = {
        of(run.a), of(run.b), uint32_t(run.prologue), run.n_values/BLOCK, first_quad(ctx, run.norm_weight), run.eps, normed != nullptr,
        uint32_t(run.head_groups), run.signs ? int32_t(first_quad(ctx, run.signs)) : -1, uint32_t(run.hadamard/4), wide,
    };
    const vk_subbuffer inputs = room_for_input(ctx, subctx, run.products[0]);
    make_input(ctx, subctx, run.products[0], { run.a.tensor, run.b.tensor, run.norm_weight, run.signs, normed }, pc, inputs);

    // Only the products follow that barrier, so what reads the norm's result runs beside them.
    ctx->unsynced_nodes_read.clear();
    ctx->unsynced_nodes_written.clear();
    for (size_t i = 0; i < run.products.size(); ++i) {
        wide ? mul_mat_wide(ctx, subctx, run.products[i], true) : multiply(ctx, subctx, run.products[i], inputs, run.residual, run.results[i]);
        ctx->unsynced_nodes_read.push_back(run.products[i]->src[0]);
        ctx->unsynced_nodes_written.push_back(run.results[i]);
    }
    if (run.residual) {
        ctx->unsynced_nodes_read.push_back(run.residual);
    }
}
