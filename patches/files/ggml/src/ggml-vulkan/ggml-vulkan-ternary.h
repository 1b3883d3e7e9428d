#pragma once

// Products with PTQ1_0 and PQ2_0 weights. Small batches have a shader of their own, and prompts take upstream's
// matrix kernels, which read these types through mul_mm_ternary.glsl.

#include "ggml-ternary-run.h"
#include "ggml-vulkan-recipe.h"

// values that a workgroup prepares, and so the largest transform that is fused
constexpr uint32_t GGML_VK_TERNARY_SPAN = 1024;

std::vector<vk_pipeline_recipe> ggml_vk_ternary_pipelines(vk_device & device);

// whether the node is a product with such weights
bool ggml_vk_is_ternary(const ggml_tensor * node);

bool ggml_vk_ternary_supports(const ggml_tensor * node);

// whether a batch of this width is small
bool ggml_vk_ternary_is_narrow(int64_t columns);

void ggml_vk_ternary_mul_mat(ggml_backend_vk_context * ctx, vk_context & subctx, ggml_tensor * dst);

// A run, after a barrier: one dispatch for the input, then one for each product.
void ggml_vk_ternary_run(ggml_backend_vk_context * ctx, vk_context & subctx, const ggml_ternary_run & run);
