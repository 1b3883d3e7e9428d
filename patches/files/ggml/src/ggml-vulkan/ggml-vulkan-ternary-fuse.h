#pragma once

// Chooses the runs of nodes that ggml_vk_ternary_run does in one go.

#include "ggml-ternary-run.h"
#include "ggml-vulkan-common.h"

struct vk_ternary_run : ggml_ternary_run {
    using ggml_ternary_run::ggml_ternary_run;

    // whether such a run starts at the first node, at any width
    bool is_found();

    // whether it does, and this batch takes it
    bool is_taken(const ggml_backend_vk_context * ctx);

    // for the counts of fusions
    const char * label() const;

private:
    bool multiplies(const ggml_tensor * mm) const override;
    void serve_readers_of_norm() override;
};

// ggml_vk_graph_optimize on the nodes between the runs, which it would pull apart
void ggml_vk_graph_optimize_around_runs(ggml_backend_t backend, ggml_cgraph * graph, ggml_backend_graph_optimize_params * params);
