#pragma once

// Attention that reads an f16, q8_0 or q4_0 cache as it is stored, with no converted copy, and reads it
// once for all the query heads of a KV head and up to 8 tokens.

#include "common.cuh"

#define FATTN_DIRECT_CELLS      64 // cache cells in a tile
#define FATTN_DIRECT_MAX_TOKENS 8  // per thread block
#define FATTN_DIRECT_MAX_ROWS   48 // tokens times query heads, per thread block

// strides are in bytes
struct fattn_direct_tensor {
    const char * data;
    int64_t      position; // token or cell
    int64_t      head;
    int64_t      seq;
};

struct fattn_direct_args {
    fattn_direct_tensor q, k, v, mask;

    float *  dst;
    float *  partial;      // optional: [row][split][dim], left for the combining kernel
    float2 * partial_meta; // [row][split]: largest logit, and sum of weights

    float scale;
    int   n_tokens;
    int   n_kv_heads;
    int   n_seqs;
    int   gqa;
    int   n_tiles;
    int   block_tokens;

    // Tile i belongs to split i % n_splits. Masked cells change nothing, so with a fixed number of splits
    // a row's result depends neither on the other rows nor on how far the cache is padded.
    int n_splits;
};

template <ggml_type type>
void fattn_direct_cuda(const fattn_direct_args & args, int head_size, cudaStream_t stream);

bool ggml_cuda_should_use_fattn_direct(int device, const ggml_tensor * dst);
void ggml_cuda_flash_attn_ext_direct(ggml_backend_cuda_context & ctx, ggml_tensor * dst);
