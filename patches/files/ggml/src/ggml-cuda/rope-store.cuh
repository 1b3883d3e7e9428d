#pragma once

#include "common.cuh"

// In batch-invariant mode, runs the RoPE of Q and of K and the stores of K and V into an f16 cache as one
// launch. Q may be absent. Returns the number of nodes after node_idx that it has computed.
int ggml_cuda_try_fuse_rope_store(ggml_backend_cuda_context & ctx, const ggml_cgraph * cgraph, int node_idx);
