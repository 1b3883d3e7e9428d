#pragma once

#include "server-slot-sched.h"

#include <string>

// Makes a resumed prompt give the bits of a cold one, on any backend.
//
// A wide batch rounds according to where it starts and ends. So a prompt is read in batches whose borders, the cuts,
// depend on the prompt alone, and a cache is reused only as far as it was cut in the same places. What follows its
// last cut is always read again: a prompt's last batch, and the reply, which was computed by decoding.
struct server_grid {
    // the widest batch; 0 outside the batch-invariant mode, and with LLAMA_NO_PROMPT_GRID=1
    int32_t width = 0;

    const llama_vocab * vocab = nullptr;

    void init(const llama_context * ctx);

    bool covers(const server_task & task) const;

    // ascending, without the prompt's start and end; none for a task that is not covered
    server_cuts cuts(const server_task & task) const;

    // whether reading `n_tokens` of a prompt of `n_total` again is worse than copying its state
    bool is_worth_saving(int32_t n_tokens, int32_t n_total) const;
};

// the last cut up to which two prompts have the same tokens and batches, or 0
int32_t server_grid_shared(const server_prompt & cached, size_t n_same_tokens, const server_cuts & cuts);
int32_t server_grid_shared(const server_prompt & cached, const server_tokens & tokens, const server_cuts & cuts);

// the last cut that has been computed, or 0
int32_t server_grid_held(const server_prompt & cached);

// like server_grid_shared(), for a model that may have to go back to a checkpoint
int32_t server_grid_reusable(const server_prompt & cached, const server_tokens & tokens, const server_cuts & cuts);

// The cuts are the end of a slot's file. Both return their size in bytes, or 0 if they fail.
size_t server_grid_append(const std::string & path, const server_cuts & cuts);
size_t server_grid_read  (const std::string & path, size_t offset, server_cuts & cuts);
