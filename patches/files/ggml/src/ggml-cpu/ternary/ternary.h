#pragma once

// Products with PTQ1_0 and PQ2_0 weights, for AVX2, AVX-512 and NEON with dot products. A column's
// result has the same bits at any width, on any number of threads and on all three.

#include "ggml.h"

struct ggml_compute_params;

#ifdef __cplusplus
extern "C" {
#endif

// bytes of work buffer that ggml_ternary_mul_mat needs, 0 if it does not cover dst
size_t ggml_ternary_mul_mat_work_size(const struct ggml_tensor * dst);

// false, having done nothing, if it does not cover dst
bool ggml_ternary_mul_mat(const struct ggml_compute_params * params, struct ggml_tensor * dst);

#ifdef __cplusplus
}
#endif
