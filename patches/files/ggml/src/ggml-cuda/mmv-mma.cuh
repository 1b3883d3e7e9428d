#pragma once

// Batch-invariant mat-vec for Q4_0, Q8_0, the K types and IQ4_XS, on the int8 tensor cores of Ampere and later.
//
// One kernel, whose tiles are 8 columns wide, serves every width. Activations have a scale for 32 values, as
// in Q8_1. The order of the float sums depends on the row's length alone, so no column affects another.

#include "common.cuh"

#define MMV_MMA_MAX_MATRICES 4

struct mmv_mma_product {
    const ggml_tensor * weights;
    const ggml_tensor * gate;     // optional, like weights: the result is multiplied by the SiLU of its product
    const ggml_tensor * residual; // optional, laid out as dst: added last
    const ggml_tensor * dst;
};

// products of one input, which is quantized once
struct mmv_mma_job {
    const ggml_tensor * input;
    const ggml_tensor * norm_weight; // optional: the products are of rms_norm(input, eps) times this
    float               eps;
    int                 n_products;
    mmv_mma_product     products[MMV_MMA_MAX_MATRICES];
};

// whether the mode is on and this card has a kernel for the type
bool ggml_cuda_mmv_mma_supports(ggml_type type, int cc);

bool ggml_cuda_should_use_mmv_mma(const ggml_tensor * src0, const ggml_tensor * src1, const ggml_tensor * dst, int cc);

// The results may share memory with the input.
void ggml_cuda_mmv_mma(ggml_backend_cuda_context & ctx, const mmv_mma_job & job);
