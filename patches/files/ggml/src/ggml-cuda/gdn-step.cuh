#pragma once

// A gated delta net layer of one sequence and up to 8 tokens in two launches, with both of its states read from
// and written to the cache in place. Each token runs the same instructions, whatever the batch.

#include "common.cuh"

struct ggml_cuda_gated_delta_net_fused_cache;

// the index of the GATED_DELTA_NET node that such a layer starting at node_idx would end in, or -1
int ggml_cuda_find_gdn_step(const ggml_cgraph * cgraph, int node_idx);

// runs the nodes from node_idx to gdn_idx and stores the new states in `cache`; false if they are not such a layer
bool ggml_cuda_try_gdn_step(ggml_backend_cuda_context & ctx, const ggml_cgraph * cgraph, int node_idx, int gdn_idx,
                            const ggml_cuda_gated_delta_net_fused_cache & cache);
