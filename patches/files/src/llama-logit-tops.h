#pragma once

// The largest logit of each run of a row, found on the device. With them a sampler reads a tenth of a large vocabulary,
// and leaves the processor's caches to the rest of the round. Staging API, like llama-ext.h.
//
// LLAMA_LOGIT_TOPS=0 turns them off, and 1 asks for them on the CPU and for a small vocabulary too.

#include "llama.h"

#define LLAMA_LOGIT_RUN 64

// n_vocab/LLAMA_LOGIT_RUN values for the row of llama_get_logits_ith(), as it was computed, or null
extern "C" LLAMA_API const float * llama_get_logit_tops_ith(struct llama_context * ctx, int32_t i);

// the node that finds them, or null where that would not pay
ggml_tensor * llama_logit_tops_build(ggml_context * ctx, const llama_model & model, ggml_tensor * logits);
