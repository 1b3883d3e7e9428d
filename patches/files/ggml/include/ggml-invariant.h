#pragma once

// Batch-invariant mode, switched on by GGML_CUDA_BATCH_INVARIANT=1 for the CPU and CUDA backends:
// a token's result has the same bits whether it is computed alone or in a small batch, so that
// speculative decoding cannot change the output.

#include "ggml.h"

#define GGML_INVARIANT_MAX_BATCH 32

#ifdef __cplusplus
extern "C" {
#endif

GGML_API bool ggml_batch_invariant(void);

// whether the mode is on and covers a batch of this many tokens
static inline bool ggml_invariant_width(int64_t n_tokens) {
    return n_tokens <= GGML_INVARIANT_MAX_BATCH && ggml_batch_invariant();
}

// Whether it covers this operation's batch, which a card must then not borrow from the host. An operation on heads
// counts as wide at every width if it has more heads than the mode has tokens.
GGML_API bool ggml_invariant_op(const struct ggml_tensor * op);

#ifdef __cplusplus
}
#endif
