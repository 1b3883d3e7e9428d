#pragma once

#include "common.cuh"

// Runs, in two launches, the nodes from node_idx on that form
//   [norm or gate] [head permutation] [signs] [Hadamard] ternary products [small BF16 products] [residual]
// and returns how many further nodes that covered: 0 if it ran nothing.
int ggml_cuda_try_fuse_ternary(ggml_backend_cuda_context & ctx, const ggml_cgraph * cgraph, int node_idx);
