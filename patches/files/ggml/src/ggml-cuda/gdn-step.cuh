#pragma once

// ggml_delta_step in two launches. Each token runs the same arithmetic, whatever the batch, except in
// prompts on the cards that gated-delta-net-mma.cu serves.

#include "common.cuh"
#include "ggml-delta-step.h"

// The products that make alpha and beta have so few rows that launches of their own would cost more than their
// work. The step can make them on the way.
struct ggml_cuda_delta_products {
    const char *  alpha; // weights, a row for each value head
    const char *  beta;
    ggml_type     type;
    const float * input; // [n_values, n_tokens, n_seqs]
    int           n_values;
};

bool ggml_cuda_delta_step_supported(int device, const ggml_tensor * node);
bool ggml_cuda_delta_step_multiplies(const ggml_tensor * weights);

// with `products`, the node's alpha and beta are not read
void ggml_cuda_delta_step(ggml_backend_cuda_context & ctx, const ggml_tensor * node, const ggml_cuda_delta_products * products = nullptr);
