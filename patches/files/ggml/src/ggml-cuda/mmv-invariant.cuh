#pragma once

// Mat-vec for up to 8 columns, of any weight type and on any hardware, in which a column's result does not
// depend on the number of columns. PTQ1_0 and PQ2_0 also take it wherever their tensor-core kernels do not apply.

#include "common.cuh"

// ids is null except for MUL_MAT_ID
bool ggml_cuda_should_use_mmv_invariant(const ggml_tensor * src0, const ggml_tensor * src1, const ggml_tensor * ids, const ggml_tensor * dst);
void ggml_cuda_mul_mat_vec_invariant(
        ggml_backend_cuda_context & ctx, const ggml_tensor * src0, const ggml_tensor * src1, const ggml_tensor * ids, ggml_tensor * dst);
