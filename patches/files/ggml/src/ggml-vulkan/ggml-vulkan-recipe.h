#pragma once

#include "ggml-vulkan-common.h"

// what ggml_vk_load_shaders needs to make a pipeline that another file owns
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
