#pragma once

// One context for several sequences, each of which gets the bits that it would get alone. Staging API, like llama-ext.h.

#include "llama.h"

extern "C" {

// Lets the contexts that are made from now on replace a unified cache by a pool (llama-kv-pool.h), if they are in the
// batch-invariant mode with flash attention and their architecture is known to suit. The caller then promises:
//   - a batch is one sequence, or has at most GGML_INVARIANT_MAX_BATCH tokens, in order of their sequences
//   - positions are never shifted
LLAMA_API void llama_kv_share_allow(bool allow);

// the pool's pages, or 0 if the context has none
LLAMA_API uint32_t llama_kv_share_pages(const struct llama_context * ctx);

}

// a sequence takes whole pages of this many cells
#define LLAMA_KV_SHARE_PAGE 256
