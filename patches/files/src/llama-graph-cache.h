#pragma once

// The graphs that a context has used lately, each built, split and allocated. A drafting server changes the shape
// of its batch at nearly every call. Each graph has its own arena, which is also what the CUDA backend knows its
// captured graphs by.

#include "llama-graph.h"

#include "ggml-backend-plan.h"

#include <list>
#include <memory>

class llama_graph_cache {
public:
    // of larger batches, unless they are drafts, only the last graph is kept
    static constexpr uint32_t MAX_TOKENS = 32;

    // A graph that serves these parameters, now allocated in params.sched, or null.
    // `variant` tells apart the graphs that the caller builds for the same parameters.
    llm_graph_result * find(const llm_graph_params & params, uint32_t variant);

    // An empty result to build that graph in. Call allocated() once the scheduler has allocated it.
    llm_graph_result * make_room(const llm_graph_params & params, uint32_t variant, int64_t max_nodes);

    void allocated(ggml_backend_sched_t sched);

    const llm_graph_result & last() const { return *entries.front().res; }

    // needed whenever the scheduler is used for anything else, or graphs change in ways that their parameters do not show
    void clear();

private:
    static constexpr size_t MAX_GRAPHS = 24;

    struct shape {
        uint32_t n_tokens; // 0 for the graphs that are not kept
        uint32_t n_outputs;
        uint32_t variant;

        bool operator==(const shape & other) const {
            return n_tokens == other.n_tokens && n_outputs == other.n_outputs && variant == other.variant;
        }
    };

    struct plan_deleter {
        void operator()(ggml_backend_sched_plan_t plan) const { ggml_backend_sched_plan_free(plan); }
    };

    struct entry {
        shape     key  = {};
        llama_pos page = 0; // of the cache, when it was last used

        llm_graph_result_ptr                                   res;
        std::unique_ptr<ggml_backend_sched_plan, plan_deleter> plan;
    };

    static shape shape_of(const llm_graph_params & params, uint32_t variant);

    std::list<entry> entries; // the last used first

    bool front_is_allocated = false;
};
