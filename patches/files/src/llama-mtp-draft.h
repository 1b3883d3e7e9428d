#pragma once

// Greedy drafting with an MTP head, several tokens in one graph. Staging API, like llama-ext.h.

#include "llama.h"

#define LLAMA_MTP_MAX_DRAFTS  16
#define LLAMA_MTP_MAX_CHOICES 32

extern "C" {

// Whether llama_mtp_draft() can serve this context, whose head must be of one block. Prepares it if so.
LLAMA_API bool llama_mtp_draft_init(struct llama_context * ctx);

// Decodes a batch of one sequence that fits in a ubatch, whose entries have tokens and states and ask for no output.
// Its last n_drafts - 1 entries only hold places, each for the token and the state that the head gives before it.
// Writes the n_drafts choices and their probabilities. Returns what llama_decode() would.
//
// With a pool (llama-kv-share.h), the batch may be several such of one length, in order of their sequences, with
// LLAMA_MTP_MAX_CHOICES drafts in all. The choices are in the same order.
LLAMA_API int32_t llama_mtp_draft(struct llama_context * ctx, struct llama_batch_ext * batch, int32_t n_drafts, llama_token * tokens, float * probs);

}
