#include "ternary.cuh"

// all of src1's columns can go into one launch
static bool has_one_matrix(const ggml_tensor * src0, const ggml_tensor * src1) {
    return ggml_is_matrix(src0) && ggml_is_contiguous(src1);
}

bool ggml_cuda_should_use_ternary(const ggml_tensor * src0, const ggml_tensor * src1, const ggml_tensor * dst, int cc) {
    const int64_t n_cols = has_one_matrix(src0, src1) ? ggml_nrows(src1) : src1->ne[1];

    // MMQ keeps wide Q2_0 batches: with two scales to a block they gain little here
    const bool ours = src0->type == GGML_TYPE_PTQ1_0 || src0->type == GGML_TYPE_PQ2_0 ||
                     (src0->type == GGML_TYPE_Q2_0 && n_cols <= TERNARY_MMV_MAX_COLS);

    return ours && turing_mma_available(cc) && src0->ne[0] % QK_TERNARY == 0 &&
        src0->nb[1] == ggml_row_size(src0->type, src0->ne[0]) && ggml_cuda_is_aligned(src0, 4) &&
        src1->type == GGML_TYPE_F32 && ggml_cuda_is_aligned(src1, 16) &&
        dst->type  == GGML_TYPE_F32 && ggml_is_contiguous(dst);
}

void ggml_cuda_ternary_run(ggml_backend_cuda_context & ctx, ggml_type type, const ternary_input & input, ternary_product product) {
    ggml_cuda_pool_alloc<char> tiles(ctx.pool(), ternary_tiles_size(type, input.n_values, input.n_cols));
    ternary_quantize_cuda(type, input, tiles.get(), ctx.stream());

    product.tiles    = tiles.get();
    product.n_blocks = input.n_values/QK_TERNARY;
    product.n_cols   = input.n_cols;
    if (input.n_cols > TERNARY_MMV_MAX_COLS) {
        ternary_mmq_cuda(type, product, ctx.stream());
    } else if (const int n_sms = ggml_cuda_info().devices[ctx.device].nsm; ternary_should_go_wide(product, n_sms)) {
        ternary_mmv_wide_cuda(type, product, n_sms, ctx.stream());
    } else {
        ternary_mmv_cuda(type, product, ctx.stream());
    }
}

void ggml_cuda_mul_mat_ternary(ggml_backend_cuda_context & ctx, const ggml_tensor * src0, const ggml_tensor * src1, ggml_tensor * dst) {
    GGML_TENSOR_BINARY_OP_LOCALS

    const bool once = has_one_matrix(src0, src1);

    for (int64_t i3 = 0; i3 < (once ? 1 : ne3); ++i3) {
        for (int64_t i2 = 0; i2 < (once ? 1 : ne2); ++i2) {
            ternary_input input = {};
            input.n_values     = ne10;
            input.n_cols       = once ? ggml_nrows(src1) : ne11;
            input.a.data       = (const float *) ((const char *) src1->data + i2*nb12 + i3*nb13);
            input.a.run        = ne10;
            input.a.col_stride = once ? ne10 : nb11/sizeof(float);

            ternary_product product = {};
            product.matrices[0].weights = (const char *) src0->data + i2/(ne2/ne02)*nb02 + i3/(ne3/ne03)*nb03;
            product.matrices[0].dst     = (float *) ((char *) dst->data + i2*nb2 + i3*nb3);
            product.matrices[0].n_rows  = ne01;

            ggml_cuda_ternary_run(ctx, src0->type, input, product);
        }
    }
}
