#pragma once

// The decoder block of an MTP head, built on tensors that the caller supplies: that of llama-mtp-head.h, or qwen35's,
// which also gates its attention.

#include "llama-graph.h"
#include "llama-model.h"

#include <functional>

struct llm_graph_mtp_block : llm_graph_context {
    // stores K and V, and gives the attention of Q
    using attend_fn = std::function<ggml_tensor * (ggml_tensor * q, ggml_tensor * k, ggml_tensor * v, float scale)>;

    const int           il    = hparams.n_layer();
    const llama_layer & layer = model.layers[il];

    explicit llm_graph_mtp_block(const llm_graph_params & params);

    static bool supports(const llama_model & model);

    static ggml_tensor * embedding_table(const llama_model & model);

    // The normed output, from each token's embedding and the hidden state of the position before it.
    // Unless n_last is 0, the tokens are that many equal groups, and all but the last of each just leave their K and V.
    ggml_tensor * build_block(ggml_tensor * embd, ggml_tensor * state, ggml_tensor * pos, const attend_fn & attend, int64_t n_last) const;

    // calls f with the attention input: the head has no window, but its cache is of the model's kind
    template <typename F>
    auto with_cache(F f) const {
        return hparams.swa_type == LLAMA_SWA_TYPE_NONE ? f(build_attn_inp_kv()) : f(build_attn_inp_kv_iswa());
    }

private:
    const bool gated = model.arch == LLM_ARCH_QWEN35;

    ggml_tensor * norm(ggml_tensor * cur, ggml_tensor * weight) const;

    ggml_tensor * build_attention(ggml_tensor * cur, ggml_tensor * pos, const attend_fn & attend, int64_t n_last) const;
};

// one logit for each row of the head's output matrix
ggml_tensor * llama_mtp_block_logits(const llm_graph_context & graph, const llama_layer & layer, ggml_tensor * cur);
