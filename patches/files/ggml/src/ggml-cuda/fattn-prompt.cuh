#pragma once

// Attention of a batch that is too wide for the invariant mode, straight from a q8_0 or q4_0 cache.

#include "fattn-direct.cuh"

#define FATTN_PROMPT_HEAD_SIZE 256

// chooses its own blocks of tokens and its own splits
void fattn_prompt_cuda(ggml_backend_cuda_context & ctx, ggml_type type, fattn_direct_args args);
