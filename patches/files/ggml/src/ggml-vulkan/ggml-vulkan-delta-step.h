#pragma once

// ggml_delta_step in two dispatches, and one more before them if the plan copies rows.

#include "ggml-delta-step.h"
#include "ggml-vulkan-recipe.h"

std::vector<vk_pipeline_recipe> ggml_vk_delta_step_pipelines(vk_device & device);

void ggml_vk_delta_step(ggml_backend_vk_context * ctx, vk_context & subctx, const ggml_tensor * node);
