#pragma once

// --spec-auto: drafts with the head (whatever common_speculative has) or the lookup, as the policy chooses.

#include "speculative.h"

#include <memory>

// the longest draft with these parameters, 0 without --spec-auto
int32_t common_speculative_auto_n_max(const common_params & params);

class common_speculative_auto {
public:
    // `spec` may be null. `replays` says that a rejection restores a checkpoint.
    common_speculative_auto(const common_params & params, common_speculative * spec, llama_context * ctx_tgt, bool replays);
    ~common_speculative_auto();

    void begin(llama_seq_id seq_id, const llama_tokens & prompt);

    // Joins the next round, also with no room for a draft. Unless n_head is 0, that round drafts so many with the head.
    void add(llama_seq_id seq_id, const common_speculative_draft_params & dp, int32_t n_head);

    // Fills the results of the sequences that have joined. If the batch is to hold a replay too, they stay empty.
    void draft(bool has_replay);

    // call after every decode, with the size of its batch
    void decoded(int32_t n_tokens);

    // Call with the tokens that each decode adds to a sequence: the accepted ones, then the target's own.
    // After a draft, this takes the place of common_speculative_accept(). The first `n_matched` were in the draft.
    void accept(llama_seq_id seq_id, const llama_token * tokens, size_t n_tokens, size_t n_matched);

private:
    struct impl;
    std::unique_ptr<impl> pimpl;
};
