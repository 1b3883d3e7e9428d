#pragma once

#include "common.cuh"

// ARGMAX of one row, its SOFT_MAX, and GET_ROWS of the one from the other, in one launch: a greedy choice and its
// probability. Returns the number of nodes to skip, or 0.
int ggml_cuda_try_fuse_pick(ggml_backend_cuda_context & ctx, const ggml_cgraph * cgraph, int node_idx);
