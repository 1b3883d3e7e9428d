#pragma once

// Products of PTQ1_0, PQ2_0 and Q2_0 matrices on int8 tensor cores, straight from the packed weights.
//
// Activations are quantized once into tiles of 8 columns by 128 values, in the order in which the
// weights unpack. A block's sum is an exact integer, and the order of the float sum over blocks
// depends on the matrix alone, so a column has the same bits in every kernel, whatever is beside it.

#include "common.cuh"
#include "ggml-ternary-prologue.h"

#define TERNARY_TILE_COLS    8
#define TERNARY_MAX_MATRICES 3

// wider batches take the matrix kernel
#define TERNARY_MMV_MAX_COLS 32

// activation scales per 128 values, one for each weight scale
static constexpr __host__ __device__ int ternary_scales(ggml_type type) {
    return type == GGML_TYPE_Q2_0 ? 2 : 1;
}

static constexpr __host__ __device__ int ternary_tile_bytes(ggml_type type) {
    return TERNARY_TILE_COLS*(QK_TERNARY + 16*ternary_scales(type));
}

static inline size_t ternary_tiles_size(ggml_type type, int64_t n_values, int64_t n_cols) {
    return (size_t) ternary_tile_bytes(type) * (n_values/QK_TERNARY) * ((n_cols + TERNARY_TILE_COLS - 1)/TERNARY_TILE_COLS);
}

// f32 columns made of equally spaced runs; all counts are floats and multiples of 4
struct ternary_operand {
    const float * data;
    int           run;
    int64_t       run_stride;
    int64_t       col_stride;
};

// what becomes of the activations before they are quantized, in the order of the fields
struct ternary_input {
    ternary_prologue prologue;
    ternary_operand  a;
    ternary_operand  b;
    const float *    norm_weight;
    float            eps;
    float *          copy;        // optional: receives the prologue's result
    int              head_groups; // if not 0, heads of 128 go from [groups, repeats] to [repeats, groups]
    const float *    signs;       // optional
    int              hadamard;    // block size of the transform, 0 for none
    int              n_values;
    int              n_cols;
};

struct ternary_matrix {
    const char *  weights;
    const float * residual; // optional, laid out as dst
    float *       dst;
    int           n_rows;
};

// matrices of one type that multiply the same activations
struct ternary_product {
    ternary_matrix matrices[TERNARY_MAX_MATRICES];
    const char *   tiles;
    int            n_blocks;
    int            n_cols;
};

void ternary_quantize_cuda(ggml_type type, const ternary_input & input, char * tiles, cudaStream_t stream);
void ternary_mmv_cuda(ggml_type type, const ternary_product & product, cudaStream_t stream);
void ternary_mmv_wide_cuda(ggml_type type, const ternary_product & product, int n_sms, cudaStream_t stream);
void ternary_mmq_cuda(ggml_type type, const ternary_product & product, cudaStream_t stream);

// which of the two mat-vecs is the faster
bool ternary_should_go_wide(const ternary_product & product, int n_sms);

bool ggml_cuda_should_use_ternary(const ggml_tensor * src0, const ggml_tensor * src1, const ggml_tensor * dst, int cc);
void ggml_cuda_mul_mat_ternary(ggml_backend_cuda_context & ctx, const ggml_tensor * src0, const ggml_tensor * src1, ggml_tensor * dst);

// quantizes the input and multiplies; fills in the product's tiles and sizes
void ggml_cuda_ternary_run(ggml_backend_cuda_context & ctx, ggml_type type, const ternary_input & input, ternary_product product);
