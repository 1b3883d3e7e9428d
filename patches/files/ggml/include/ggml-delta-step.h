#pragma once

// The recurrent part of a gated delta net layer as one operation: convolution, SiLU, the norms of queries and keys,
// both gates and the delta rule. It updates the layer's caches in place, and can be undone token by token.
//
// A cache row holds a settled state, and a record of the tokens after it. A step replays as many recorded tokens as
// it is told to, runs its own first token, stores that state, and only records the rest. To roll back is to replay
// fewer. A batch that is too long for the record is settled whole.
//
// The node is a GGML_OP_CUSTOM without a function, which backends that do not know it refuse.

#include "ggml.h"

#define GGML_DELTA_HEAD 128 // size of all heads
#define GGML_DELTA_TAPS 4   // of the convolution

// as a count of tokens to replay: start from zeros, whatever the row holds
#define GGML_DELTA_FRESH (-1)

#ifdef __cplusplus
extern "C" {
#endif

// all F32; channels are the queries, keys and values, and value head h uses key head h % k_heads
struct ggml_delta_caches {
    struct ggml_tensor * conv;   // [(GGML_DELTA_TAPS - 1)*channels, rows]
    struct ggml_tensor * state;  // [GGML_DELTA_HEAD*GGML_DELTA_HEAD*v_heads, rows]
    struct ggml_tensor * record; // [ggml_delta_entry_size(), capacity, rows]; if NULL, nothing is replayed
};

struct ggml_delta_inputs {
    struct ggml_tensor * qkv;   // [channels, n_tokens, n_seqs]
    struct ggml_tensor * alpha; // [v_heads, n_tokens, n_seqs]; the state decays by exp(rate*softplus(alpha + bias))
    struct ggml_tensor * beta;  // [1, v_heads, n_tokens, n_seqs], before its sigmoid
    struct ggml_tensor * taps;  // [GGML_DELTA_TAPS, channels]
    struct ggml_tensor * bias;  // [v_heads]
    struct ggml_tensor * rate;  // [v_heads]
    float                eps;
};

// floats in the record of one token
GGML_API int64_t ggml_delta_entry_size(int64_t k_heads, int64_t v_heads);

// The plan is pairs of I32: for each sequence its row and the count of tokens to replay, then any number of
// rows to copy beforehand, from and to. Returns [GGML_DELTA_HEAD, v_heads, n_tokens, n_seqs].
GGML_API struct ggml_tensor * ggml_delta_step(
        struct ggml_context * ctx, struct ggml_delta_caches caches, struct ggml_tensor * plan, struct ggml_delta_inputs inputs);

// A step without tokens. The result holds nothing.
GGML_API struct ggml_tensor * ggml_delta_settle(
        struct ggml_context * ctx, struct ggml_delta_caches caches, struct ggml_tensor * plan, int64_t n_seqs);

//
// for backends
//

enum ggml_delta_src {
    GGML_DELTA_SRC_CONV,
    GGML_DELTA_SRC_STATE,
    GGML_DELTA_SRC_PLAN,
    GGML_DELTA_SRC_RECORD,
    GGML_DELTA_SRC_QKV,
    GGML_DELTA_SRC_ALPHA,
    GGML_DELTA_SRC_BETA,
    GGML_DELTA_SRC_TAPS,
    GGML_DELTA_SRC_BIAS,
    GGML_DELTA_SRC_RATE,
};

// offsets and sizes are in floats
struct ggml_delta_layout {
    int k_heads, v_heads, channels;
    int n_tokens, n_seqs, n_copies;
    int n_settled; // tokens that enter the stored state; the others are recorded
    int capacity;

    // An entry is the token's qkv, and from these offsets what replays it: state = decay*state + delta*key.
    int entry_keys, entry_deltas, entry_decays, entry_size;

    // the node's data is the result, and from here room for [channels, n_tokens, n_seqs]
    int64_t scratch;

    float eps;
};

GGML_API bool ggml_is_delta_step(const struct ggml_tensor * node);

GGML_API struct ggml_delta_layout ggml_delta_step_layout(const struct ggml_tensor * node);

#ifdef __cplusplus
}
#endif
