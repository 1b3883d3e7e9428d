#pragma once

// The tokens that an MTP head chooses from in llama_mtp_draft(), each with a row of logits and an embedding.

#include "llama-graph.h"

#include "ggml-cpp.h"

#include <vector>

class llama_mtp_vocab {
public:
    // all that the head has
    explicit llama_mtp_vocab(const llama_model & model);

    // A short one, which reads less of the output matrix: the first n_first tokens, which tokenizers give to the common
    // ones, and an eighth as many spare rows for the special tokens and for those that it has learnt.
    llama_mtp_vocab(const llama_model & model, int32_t n_first);

    static bool can_shorten(const llama_model & model, int32_t n_first);

    // Gives the token a row of a short vocabulary, in place of one that has not been seen lately. False if it had one.
    bool learn(llama_token id);

    // fills the rows that learn() gave out; no graph that reads them may be running
    void update();

    ggml_tensor * build_logits(const llm_graph_context & graph, ggml_tensor * state) const;

    ggml_tensor * build_embedding(const llm_graph_context & graph, ggml_tensor * row) const;

    llama_token token(int32_t row) const { return ids.empty() ? row : ids.at(row); }

private:
    void gather_embeddings();

    void copy_embedding(int64_t row);

    const llama_model & model;

    ggml_tensor * const table; // the head's embeddings, by token

    std::vector<llama_token> ids; // of each row; empty if every token has its own

    ggml_context_ptr ctx;

    // by row, and if possible where the head's device can read them
    ggml_tensor *           embeddings = nullptr;
    ggml_backend_buffer_ptr buf_embeddings;

    // the rest is for a short vocabulary

    struct spare_row {
        bool seen  = false; // since the hand last passed it
        bool stale = true;
    };

    ggml_tensor *           output_first = nullptr; // a view of the whole matrix
    ggml_tensor *           output_spare = nullptr;
    ggml_backend_buffer_ptr buf_output;

    std::vector<spare_row> spares;
    std::vector<int32_t>   spare_of; // for each token, or -1

    size_t n_special = 0; // the first spare rows, which are never given out
    size_t hand      = 0;
    bool   any_stale = true;
};
