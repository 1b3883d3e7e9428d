#include "llama-graph-cache.h"

#include <algorithm>

// the KV cache is read in multiples of 256 cells, so a graph goes stale only when this changes
static llama_pos page_of(const llama_ubatch & ubatch) {
    return ubatch.pos ? ubatch.pos[ubatch.n_tokens - 1]/256 : 0;
}

llama_graph_cache::shape llama_graph_cache::shape_of(const llm_graph_params & params, uint32_t variant) {
    // backend samplers and the MoE cache point into the graph that was built last
    const bool keep = (params.ubatch.n_tokens <= MAX_TOKENS || variant != 0) && params.samplers.empty() && !params.moe_cache &&
        !params.cparams.pipeline_parallel && !params.cparams.cb_eval;

    return keep ? shape{ params.ubatch.n_tokens, params.n_outputs, variant } : shape{ 0, params.n_outputs > 0, variant };
}

llm_graph_result * llama_graph_cache::find(const llm_graph_params & params, uint32_t variant) {
    const shape key = shape_of(params, variant);

    for (auto it = entries.begin(); it != entries.end(); ++it) {
        const bool is_allocated = front_is_allocated && it == entries.begin();

        if (!(it->key == key) || !(is_allocated || it->plan) || !it->res->can_reuse(params)) {
            continue;
        }
        if (!is_allocated && !ggml_backend_sched_plan_restore(params.sched, it->plan.get())) {
            it->plan.reset();
            continue;
        }

        it->page = page_of(params.ubatch);
        entries.splice(entries.begin(), entries, it);
        front_is_allocated = true;

        return it->res.get();
    }
    return nullptr;
}

llm_graph_result * llama_graph_cache::make_room(const llm_graph_params & params, uint32_t variant, int64_t max_nodes) {
    const shape     key  = shape_of(params, variant);
    const llama_pos page = page_of(params.ubatch);

    // in the arena of a stale graph of the same shape, the backend updates its captured graph and need not make a new one
    auto it = std::find_if(entries.begin(), entries.end(), [&](const entry & e) {
        return e.key == key && (!e.plan || e.page != page);
    });
    if (it == entries.end()) {
        if (entries.size() < MAX_GRAPHS) {
            entries.emplace_back().res = std::make_unique<llm_graph_result>(max_nodes);
        }
        it = std::prev(entries.end());
    }

    it->key  = key;
    it->page = page;
    it->plan.reset();
    it->res->set_max_nodes(max_nodes);
    it->res->reset();

    entries.splice(entries.begin(), entries, it);
    front_is_allocated = false;

    return it->res.get();
}

void llama_graph_cache::allocated(ggml_backend_sched_t sched) {
    entry & e = entries.front();

    if (e.key.n_tokens > 0) {
        e.plan.reset(ggml_backend_sched_plan_save(sched));
    }
    front_is_allocated = true;
}

void llama_graph_cache::clear() {
    for (entry & e : entries) {
        e.plan.reset();
        e.res->reset();
    }
    front_is_allocated = false;
}
