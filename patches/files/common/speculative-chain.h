#pragma once

// Drives an MTP head through llama_mtp_draft(). While a reply is generated, the tokens that the target has decoded
// wait here with their states, and the head catches up on them in the graph of its next draft, or 8 at a time.

#include "common.h"

#include <deque>
#include <memory>
#include <vector>

class common_speculative_chain {
public:
    // null if the head cannot draft this way, or with LLAMA_MTP_CHAIN=0
    static std::unique_ptr<common_speculative_chain> create(llama_context * ctx_dft, uint32_t n_seq, int32_t n_max);

    common_speculative_chain(llama_context * ctx_dft, uint32_t n_seq, int32_t n_max);

    // between these two the head's memory may lack the sequence's last tokens, so it must not be saved or copied
    void begin(llama_seq_id seq_id);
    bool end  (llama_seq_id seq_id, llama_pos pos);

    bool can_defer(const common_batch & batch_tgt) const;

    // of n tokens of one sequence, the first follows state_before, and each other one the state that the target gave before it
    bool defer(const common_batch::token * tokens, int32_t n, const float * state_before, const float * states);

    // gives the head the tokens before pos that it lacks
    bool catch_up(llama_seq_id seq_id, llama_pos pos);

    // whether so many sequences are best drafted here, with so many tokens at most
    bool can_draft(size_t n_seqs, int32_t n_drafts) const;

    // asks for the tokens to follow id_last, which is at pos and follows `state`; there are none on failure
    struct request {
        llama_seq_id  seq_id;
        llama_pos     pos;
        llama_token   id_last;
        const float * state;
        int32_t       n_drafts;

        llama_tokens *       tokens;
        std::vector<float> * probs;
    };

    // in order of their sequences; as many as can be are served by one graph
    void draft(const std::vector<request> & requests);

private:
    // the most known tokens in one call
    static constexpr size_t MAX_WIDTH = 8;

    // the longest batch of the target's that can wait
    static constexpr int32_t MAX_DEFERRED = 32;

    struct row {
        llama_token        token;
        std::vector<float> state;
    };

    // The rows have no positions of their own, so that they follow the head's memory when that is shifted.
    struct sequence {
        bool generating = false;

        std::deque<row> rows;
        size_t          n_fed    = 0; // the first rows, which are the last tokens in the head's memory
        llama_pos       pos_next = 0; // of the first row that waits

        size_t n_waiting() const { return rows.size() - n_fed; }
    };

    // Drops the rows from pos on, and feeds the others until at most n_left wait.
    bool settle(llama_seq_id seq_id, llama_pos pos, size_t n_left);

    // Adds n waiting rows to the batch. Rows that the head has already go before them to make up the width, since every
    // width is another graph. Returns the number of rows in all.
    size_t add_rows(llama_seq_id seq_id, size_t n, size_t width);

    // each has `width` known tokens; only a single one may have fewer
    void draft_together(const std::vector<request> & requests, size_t width);

    void add_to_batch(llama_seq_id seq_id, llama_pos pos, llama_token token, const float * state);

    // records whether the head took the n rows of add_rows()
    bool finish_batch(llama_seq_id seq_id, size_t n, int32_t rc);

    llama_context * ctx;
    llama_memory_t  mem;

    const size_t n_embd;
    const size_t draft_width;
    const bool   is_pooled;

    common_batch batch;

    std::vector<sequence> seqs;
};
