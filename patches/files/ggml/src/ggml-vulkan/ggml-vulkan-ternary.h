#pragma once

// Products with PTQ1_0 and PQ2_0 weights. Small batches read them as they are. A prompt's matrix is
// first written as Q2_0, without loss, for whichever kernel the device has for that.

#include "ggml-vulkan-common.h"

struct vk_pipeline_recipe {
    vk_pipeline *           pipeline;
    std::string             name;
    size_t                  size;
    const void *            data;
    uint32_t                parameter_count;
    uint32_t                push_constant_size;
    std::array<uint32_t, 3> wg_denoms;
    std::vector<uint32_t>   constants;
};

std::vector<vk_pipeline_recipe> ggml_vk_ternary_pipelines(vk_device & device);

// whether the node is a product with such weights
bool ggml_vk_is_ternary(const ggml_tensor * node);

bool ggml_vk_ternary_supports(const ggml_tensor * node);

void ggml_vk_ternary_mul_mat(ggml_backend_vk_context * ctx, vk_context & subctx, ggml_tensor * dst);
