#pragma once

#include "ggml-delta-step.h"
#include "llama-memory-recurrent.h"

class llama_io_write_i;

// The recurrent memory of a model whose layers run as ggml_delta_step, which rolls back by replay.
//
// There are no snapshots, and a state never moves. A cell's `src` is its row in the caches, and its `rs_max`
// the count of recorded tokens that still belong to the sequence. `s_copy` carries the step's plan to the graph.
class llama_delta_steps {
public:
    // null for other models, if one of its devices lacks the operation, and with LLAMA_NO_DELTA_STEP=1
    static std::unique_ptr<llama_delta_steps> create(
            const llama_model & model, ggml_type type_r, ggml_type type_s, bool offload, const llama_memory_i::layer_filter_cb & filter);

    // adds a record of n_rs_seq tokens to a layer's two caches
    void add_layer(ggml_context * ctx, int il, ggml_tensor * conv, ggml_tensor * state, uint32_t n_rs_seq);

    size_t record_bytes() const;

    // gives each of these cells a row of its own, and plans their next step
    void place(std::vector<llama_memory_recurrent::mem_cell> & cells, uint32_t first, uint32_t n_seqs);

    const std::vector<int32_t> & get_plan() const { return plan; }

    // returns [head size, value heads, tokens, sequences]
    ggml_tensor * build(const llm_graph_context & graph, const llm_graph_input_rs * inp, int il,
            ggml_tensor * qkv, ggml_tensor * alpha, ggml_tensor * beta) const;

    // Settles rows outside any graph, for a saved state has no record.
    class settler {
    public:
        explicit settler(const llama_delta_steps & steps);
        ~settler();

        // writes a row of a layer's `conv` or `state` as it is after `count` recorded tokens, and changes nothing
        void write(llama_io_write_i & io, int il, ggml_tensor * cache, uint32_t row, uint32_t count);

        // the same in the caches of all layers, after which the row's record is void
        void settle_in_place(uint32_t row, uint32_t count);

    private:
        struct workspace;

        workspace & settled(int il, uint32_t row, uint32_t count);

        const llama_delta_steps & steps;

        std::map<ggml_backend_dev_t, std::unique_ptr<workspace>> workspaces;
    };

private:
    struct layer {
        ggml_backend_dev_t dev;
        ggml_delta_caches  caches;
    };

    explicit llama_delta_steps(const llama_model & model) : model(model) {}

    const llama_model & model;

    std::map<int, layer> layers;
    std::vector<int32_t> plan;
};
