#pragma once

#include "common.cuh"

// Moves the products of one input next to each other, so that they can be fused. Runs before allocation.
void ggml_cuda_group_mmv_mma(ggml_cgraph * cgraph, int cc);

// Runs a norm, the products of its result, and their SwiGLU or residual, or as much of that as begins at
// node_idx. Returns the number of further nodes that it has computed.
int ggml_cuda_try_fuse_mmv_mma(ggml_backend_cuda_context & ctx, const ggml_cgraph * cgraph, int node_idx);
