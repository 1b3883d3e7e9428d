#pragma once

// Kernels for the batches that the invariant mode covers (see ggml-invariant.h), on x86 with AVX2.
// Each returns false, having done nothing, for what it does not cover. Within those batches the
// answer never depends on the number of tokens, and nor does the order of any sum.

#include "ggml.h"

struct ggml_compute_params;

#ifdef __cplusplus
extern "C" {
#endif

// bytes of work buffer that ggml_invariant_mul_mat needs, 0 if it does not cover dst
size_t ggml_invariant_mul_mat_work_size(int n_threads, const struct ggml_tensor * dst);

bool ggml_invariant_mul_mat(const struct ggml_compute_params * params, struct ggml_tensor * dst);

bool ggml_invariant_flash_attn(const struct ggml_compute_params * params, struct ggml_tensor * dst);

#ifdef __cplusplus
}
#endif
