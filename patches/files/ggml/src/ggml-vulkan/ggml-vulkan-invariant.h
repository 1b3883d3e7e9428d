#pragma once

// The batch-invariant mode: a small batch takes the shaders that a single token takes, in parts if need be.

#include "ggml-invariant.h"
#include "ggml-vulkan-common.h"

// Cells in each split of a small batch's attention. Those that a token cannot see add exact zeros.
constexpr uint32_t GGML_VK_INVARIANT_SPLIT = 512;

// These return false, having done nothing, where the mode does not cover the operation.

bool ggml_vk_invariant_mul_mat(ggml_backend_vk_context * ctx, vk_context & subctx, ggml_tensor * dst);

// for a batch whose tokens would share a tile
bool ggml_vk_invariant_flash_attn(ggml_backend_vk_context * ctx, vk_context & subctx, const ggml_tensor * q, const ggml_tensor * k,
                                  const ggml_tensor * v, const ggml_tensor * mask, const ggml_tensor * sinks, const ggml_tensor * dst);
