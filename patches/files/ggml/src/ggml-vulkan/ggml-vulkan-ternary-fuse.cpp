#include "ggml-vulkan-ternary-fuse.h"

#include "ggml-vulkan-ternary.h"

#include <utility>

namespace {

constexpr size_t MAX_PRODUCTS = 3;
constexpr int    MAX_NODES    = 31; // fused_ops_write_mask has a bit for each

bool overlap(const ggml_tensor * x, const ggml_tensor * y) {
    const auto start = [](const ggml_tensor * t) { return (uintptr_t) t->data; };

    return x->buffer->context == y->buffer->context && start(x) < start(y) + ggml_nbytes(y) && start(y) < start(x) + ggml_nbytes(x);
}

}  // namespace

bool vk_ternary_run::multiplies(const ggml_tensor * mm) const {
    return ggml_vk_is_ternary(mm) && ggml_vk_ternary_supports(mm);
}

void vk_ternary_run::serve_readers_of_norm() {
    ggml_node_run longer = run;
    if (longer.take_if([&](const ggml_tensor * t) { return t->op == GGML_OP_MUL_MAT && t->src[1] == normed; })) {
        results.push_back(normed);
    }
}

bool vk_ternary_run::is_found() {
    return ggml_node_run::computes(run.graph->nodes[run.first]) && match(MAX_PRODUCTS, GGML_VK_TERNARY_SPAN) && run.end - run.first <= MAX_NODES;
}

bool vk_ternary_run::is_taken(const ggml_backend_vk_context * ctx) {
    // Upstream's fusions are off in the invariant mode too, but these do not depend on the batch.
    if (ctx->device->disable_ternary_fusion || !is_found()) {
        return false;
    }
    // Only the kernels for cooperative matrices take halves, and none adds a residual.
    if (!ggml_vk_ternary_is_narrow(n_cols)) {
        if (!ctx->device->coopmat_support && !ctx->device->coopmat2) {
            return false;
        }
        if (std::exchange(residual, nullptr)) {
            results  = products;
            run.end -= 1;
        }
    }
    // The norm's result is written while its input is read. In a layer that input is the residual, and so is never reused for it.
    return results.back() != normed || !overlap(a.tensor, normed);
}

const char * vk_ternary_run::label() const {
    static const char * labels[] = { "TERNARY_INPUT", "TERNARY_NORM", "TERNARY_SWIGLU", "TERNARY_SIGMOID", "TERNARY_GATED_NORM" };
    return labels[prologue];
}

void ggml_vk_graph_optimize_around_runs(ggml_backend_t backend, ggml_cgraph * graph, ggml_backend_graph_optimize_params * params) {
    const auto optimize = [&](int first, int end) {
        ggml_cgraph part = *graph;
        part.nodes  += first;
        part.n_nodes = end - first;
        ggml_vk_graph_optimize(backend, &part, params);
    };

    // A prompt's graph keeps the same order, or the allocator would plan again for each change of width.
    int first = 0;
    for (int i = 0; i < graph->n_nodes; ++i) {
        if (vk_ternary_run found(graph, i); found.is_found()) {
            optimize(first, i);
            first = found.run.end;
            i     = first - 1;
        }
    }
    optimize(first, graph->n_nodes);
}
