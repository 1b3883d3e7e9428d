#pragma once

// The graph behind llama_mtp_draft(): the head's block once for each draft, with the choice of a token and the lookup
// of its embedding in between.
//
// A head with a large vocabulary drafts from a short one, except while the text keeps bringing tokens that it lacks.
//   LLAMA_MTP_VOCAB         how many of the first tokens the short one holds; 0 for none
//   LLAMA_MTP_VOCAB_MISSES  the share of recent rounds that may bring such a token; 1 to use the short one always

#include "llama-batch.h"
#include "llama-mtp-vocab.h"

#include <memory>

class llama_mtp_chain {
public:
    // the most tensors that one draft adds to the graph
    static constexpr uint32_t NODES_PER_DRAFT = 160;

    static bool supports(const llama_model & model);

    // whether the batch is as llama_mtp_draft() asks
    static bool can_draft(const llama_batch_ext & batch, int32_t n_drafts, bool is_pooled);

    explicit llama_mtp_chain(const llama_model & model);

    // lets the short vocabulary learn the batch's tokens, and tells whether any was new to it
    bool learn(const llama_batch_ext & batch);

    // Chooses the graph for a round. Returns a number that tells it from the others, and is not 0.
    uint32_t start_round(const llama_batch_ext & batch, uint32_t n_drafts);

    ggml_cgraph * build_graph(const llm_graph_params & params) const;

    // waits for the round's graph
    void read(const llm_graph_result & res, ggml_backend_sched_t sched, llama_token * tokens, float * probs) const;

private:
    const llama_mtp_vocab & vocab() const { return use_short ? *vocab_short : vocab_whole; }

    llama_mtp_vocab                  vocab_whole;
    std::unique_ptr<llama_mtp_vocab> vocab_short;

    float max_misses = 0.25f;
    float misses     = 0.0f;

    uint32_t n_drafts  = 0;
    uint32_t n_seqs    = 0;
    bool     use_short = false;

    ggml_backend_buffer_ptr buf_results;
};
