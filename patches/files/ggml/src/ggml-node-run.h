#pragma once

// A run of consecutive graph nodes that a fusion claims one by one. Views and empty nodes in between are passed over.

#include "ggml-impl.h"

#include <algorithm>
#include <vector>

struct ggml_node_run {
    const ggml_cgraph * graph;
    int                 first;
    int                 end; // one past the last claimed node

    ggml_node_run(const ggml_cgraph * graph, int first) : graph(graph), first(first), end(first) {}

    static const ggml_tensor * storage(const ggml_tensor * t) {
        return t->view_src ? t->view_src : t;
    }

    static const ggml_tensor * without_reshapes(const ggml_tensor * t) {
        while (t->op == GGML_OP_RESHAPE) {
            t = t->src[0];
        }
        return t;
    }

    static bool computes(const ggml_tensor * t) {
        return !ggml_op_is_empty(t->op) && !ggml_is_empty(t);
    }

    // claims the next node if `accept` agrees
    template <typename F>
    const ggml_tensor * take_if(F accept) {
        int i = end;
        while (i < graph->n_nodes && !computes(graph->nodes[i])) {
            ++i;
        }
        if (i == graph->n_nodes || !(graph->nodes[i]->flags & GGML_TENSOR_FLAG_COMPUTE) || !accept(graph->nodes[i])) {
            return nullptr;
        }
        end = i + 1;
        return graph->nodes[i];
    }

    const ggml_tensor * take(ggml_op op) {
        return take_if([=](const ggml_tensor * t) { return t->op == op; });
    }

    // whether t's data comes from a claimed node, and so will not exist
    bool makes(const ggml_tensor * t) const {
        return computes(storage(t)) && std::find(graph->nodes + first, graph->nodes + end, storage(t)) != graph->nodes + end;
    }

    // whether, of all that the run computes, only `results` are needed outside it
    bool needs_only(const std::vector<const ggml_tensor *> & results) const {
        for (int i = first; i < end; ++i) {
            const ggml_tensor * node = graph->nodes[i];
            if (!makes(node) || std::find(results.begin(), results.end(), storage(node)) != results.end()) {
                continue;
            }
            int uses = 0;
            for (int j = i; j < end; ++j) {
                uses += std::count(graph->nodes[j]->src, graph->nodes[j]->src + GGML_MAX_SRC, node);
            }
            if (uses != ggml_node_get_use_count(graph, i) || (node->flags & GGML_TENSOR_FLAG_OUTPUT)) {
                return false;
            }
        }
        return true;
    }
};
