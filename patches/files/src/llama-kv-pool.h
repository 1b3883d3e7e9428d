#pragma once

// The rows of a KV cache, shared by streams that each see a cache of their own.
//
// In a unified cache, where a token's cell lies depends on the other sequences, and attention rounds accordingly. Here
// each stream has one run of rows, which begins with its cell 0, and attends to that run alone. A run may grow to the
// whole pool: when it meets the next one, the runs are moved.

#include "llama-graph.h"
#include "llama-kv-share.h"

#include <functional>
#include <memory>
#include <vector>

class llama_kv_pool {
public:
    // whether a context with these parameters is to have pools
    static bool suits(const llama_model & model, const llama_context_params & params);

    // While this lives, the caches that its thread makes are pools. `wait` ends the work that may be using their rows.
    class scope {
    public:
        scope(bool enabled, uint32_t n_ctx, std::function<void()> wait);
        ~scope();

    private:
        friend class llama_kv_pool;

        const uint32_t              n_ctx;
        const std::function<void()> wait;
    };

    // null outside a scope
    static std::unique_ptr<llama_kv_pool> create(uint32_t n_cells, uint32_t n_stream);

    uint32_t n_rows() const { return n_pages*LLAMA_KV_SHARE_PAGE; }

    uint32_t first_row(uint32_t stream) const { return firsts[stream]*LLAMA_KV_SHARE_PAGE; }

    // a tensor of n_rows() rows, and a view of it for each stream, which is kept on that stream's run
    void add(ggml_tensor * rows, const std::vector<ggml_tensor *> & views);

    // Gives each stream room for `wanted` cells, and keeps its first `held`. False, with nothing changed, if they do not fit.
    bool reserve(const std::vector<uint32_t> & held, const std::vector<uint32_t> & wanted);

    void copy(uint32_t from, uint32_t to, uint32_t n_cells) const;

private:
    struct tensor {
        ggml_tensor *              rows;
        std::vector<ggml_tensor *> views;
    };

    llama_kv_pool(uint32_t n_cells, uint32_t n_rows, uint32_t n_stream, std::function<void()> wait);

    // the first page of each stream; empty if some stream would have to move
    std::vector<uint32_t> leave_in_place(std::vector<uint32_t> order, size_t n_held, const std::vector<uint32_t> & sizes) const;

    void move_pages(uint32_t from, uint32_t to, uint32_t n) const;

    const uint32_t n_cells; // of one stream
    const uint32_t n_pages;

    const std::function<void()> wait;

    std::vector<uint32_t> firsts;
    std::vector<tensor>   tensors;
};

// The attention of q, whose tokens are in equal groups, each to its own window of all the pool's rows in k and v.
ggml_tensor * llama_kv_pool_attend(const llm_graph_context & graph, const std::vector<llm_attn_window> & windows,
        ggml_tensor * q, ggml_tensor * k, ggml_tensor * v, ggml_tensor * sinks, float scale, int il);
