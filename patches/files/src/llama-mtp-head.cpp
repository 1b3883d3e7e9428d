#include "llama-mtp-head.h"

#include "llama-model-loader.h"
#include "llama-mtp-block.h"

#include <cmath>
#include <stdexcept>

bool llama_mtp_head_is_shared(const llama_model & model) {
    switch (model.arch) {
        case LLM_ARCH_GEMMA3:
        case LLM_ARCH_LLAMA:
        case LLM_ARCH_QWEN2:
        case LLM_ARCH_QWEN3:
        case LLM_ARCH_QWEN3MOE:
            return model.hparams.n_layer_nextn > 0;
        default:
            return false;
    }
}

void llama_mtp_head_load_output(llama_model_base & model, llama_model_loader & ml, int il, int flags) {
    const auto    d2t_name = model.tn(LLM_TENSOR_NEXTN_D2T, il);
    const auto *  d2t      = ml.get_tensor_meta(d2t_name.str().c_str());
    const int64_t n_rows   = d2t ? d2t->ne[0] : model.vocab.n_tokens();

    if (d2t) {
        if (d2t->type != GGML_TYPE_I32 || n_rows > model.vocab.n_tokens()) {
            throw std::runtime_error(d2t_name.str() + " is not a list of tokens");
        }
        model.d2t = model.create_tensor(d2t_name, { n_rows }, flags);
    } else {
        flags |= model.TENSOR_NOT_REQUIRED;
    }
    model.layers[il].nextn.shared_head_head = model.create_tensor(
            model.tn(LLM_TENSOR_NEXTN_SHARED_HEAD_HEAD, "weight", il), { model.hparams.n_embd, n_rows }, flags);
}

void llama_mtp_head_load(llama_model_base & model, llama_model_loader & ml) {
    const auto & hparams = model.hparams;
    if (hparams.n_layer_nextn != 1) {
        throw std::runtime_error("the MTP head of this architecture must have one block");
    }

    const int il    = hparams.n_layer();
    const int flags = model.nextn_flags(ml).mtp;
    auto &    layer = model.layers[il];

    const auto load = [&](llm_tensor tensor, const std::initializer_list<int64_t> & ne, int more_flags = 0) {
        return model.create_tensor(model.tn(tensor, "weight", il), ne, flags | more_flags);
    };

    // the model's own feed-forward length may be that of an expert
    const auto *  up     = ml.get_tensor_meta(model.tn(LLM_TENSOR_FFN_UP, "weight", il).str().c_str());
    const int64_t n_ff   = up ? up->ne[1] : hparams.n_ff(il);
    const int64_t n_embd = hparams.n_embd;
    const int64_t n_k    = hparams.n_embd_head_k(il);
    const int64_t n_v    = hparams.n_embd_head_v(il);

    layer.nextn.enorm   = load(LLM_TENSOR_NEXTN_ENORM,   { n_embd });
    layer.nextn.hnorm   = load(LLM_TENSOR_NEXTN_HNORM,   { n_embd });
    layer.nextn.eh_proj = load(LLM_TENSOR_NEXTN_EH_PROJ, { 2*n_embd, n_embd });

    layer.attn_norm   = load(LLM_TENSOR_ATTN_NORM,   { n_embd });
    layer.wq          = load(LLM_TENSOR_ATTN_Q,      { n_embd, n_k*hparams.n_head(il) });
    layer.wk          = load(LLM_TENSOR_ATTN_K,      { n_embd, n_k*hparams.n_head_kv(il) });
    layer.wv          = load(LLM_TENSOR_ATTN_V,      { n_embd, n_v*hparams.n_head_kv(il) });
    layer.attn_q_norm = load(LLM_TENSOR_ATTN_Q_NORM, { n_k });
    layer.attn_k_norm = load(LLM_TENSOR_ATTN_K_NORM, { n_k });
    layer.wo          = load(LLM_TENSOR_ATTN_OUT,    { n_v*hparams.n_head(il), n_embd });

    layer.ffn_norm = load(LLM_TENSOR_FFN_NORM, { n_embd });
    layer.ffn_gate = load(LLM_TENSOR_FFN_GATE, { n_embd, n_ff });
    layer.ffn_up   = load(LLM_TENSOR_FFN_UP,   { n_embd, n_ff });
    layer.ffn_down = load(LLM_TENSOR_FFN_DOWN, { n_ff, n_embd });

    layer.nextn.shared_head_norm = load(LLM_TENSOR_NEXTN_SHARED_HEAD_NORM, { n_embd });
    layer.nextn.embed_tokens     = load(LLM_TENSOR_NEXTN_EMBED_TOKENS, { n_embd, model.vocab.n_tokens() }, model.TENSOR_NOT_REQUIRED);

    llama_mtp_head_load_output(model, ml, il, flags);
}

llama_rope_params llama_mtp_head_rope(const llama_model & model) {
    llama_rope_params res;

    res.n_rot       = model.hparams.n_embd_head_k(model.hparams.n_layer());
    res.type        = LLAMA_ROPE_TYPE_NEOX;
    res.n_ctx_orig  = model.hparams.n_ctx_train;
    res.freq_base   = model.hparams.rope_freq_base_train;
    res.freq_scale  = 1.0f;
    res.attn_factor = 1.0f;
    res.beta_fast   = 32.0f;
    res.beta_slow   = 1.0f;

    return res;
}

ggml_tensor * llama_mtp_head_logits(const llm_graph_context & graph, const llama_layer & layer, ggml_tensor * cur) {
    const llama_model & model = graph.model;
    ggml_context *      ctx   = graph.ctx0;

    cur = llama_mtp_block_logits(graph, layer, cur);

    const int64_t n_vocab   = model.vocab.n_tokens();
    const int64_t n_outputs = cur->ne[1];

    if (model.d2t) {
        // filled as long rows: threads that take turns at rows of one value fight over each cache line
        ggml_tensor * none = ggml_fill(ctx, ggml_new_tensor_2d(ctx, GGML_TYPE_F32, n_vocab, n_outputs), -INFINITY);

        cur = ggml_set_rows(ctx, ggml_reshape_3d(ctx, none, 1, n_vocab, n_outputs),
                ggml_reshape_3d(ctx, cur, 1, cur->ne[0], n_outputs), model.d2t);
        cur = ggml_reshape_2d(ctx, cur, n_vocab, n_outputs);
    }
    return cur;
}

namespace {

struct mtp_head_graph : llm_graph_mtp_block {
    explicit mtp_head_graph(const llm_graph_params & params) : llm_graph_mtp_block(params) {
        auto inp = std::make_unique<llm_graph_input_embd_h>(hparams.n_embd_inp(), n_embd);

        inp->tokens = ggml_new_tensor_1d(ctx0, GGML_TYPE_I32, n_tokens);
        inp->embd   = ggml_new_tensor_2d(ctx0, GGML_TYPE_F32, hparams.n_embd_inp(), n_tokens);
        ggml_set_input(inp->tokens);
        ggml_set_input(inp->embd);

        ggml_tensor * embd  = ubatch.token ? build_embd_rows(embedding_table(model), inp->tokens) : inp->embd;
        ggml_tensor * state = inp->h = build_inp_embd_state(inp.get(), n_embd);

        res->add_input(std::move(inp));

        const auto attend = [&](ggml_tensor * q, ggml_tensor * k, ggml_tensor * v, float scale) {
            return with_cache([&](auto * cache) {
                return build_attn(cache, nullptr, nullptr, nullptr, q, k, v, nullptr, nullptr, nullptr, scale, il);
            });
        };

        ggml_tensor * cur = build_block(embd, state, build_inp_pos(), attend, 0);

        cur = ggml_get_rows(ctx0, cur, build_inp_out_ids());
        cb(cur, "h_nextn", -1);
        res->t_h_nextn = cur;

        cur = llama_mtp_head_logits(*this, layer, cur);
        cb(cur, "result_output", -1);
        res->t_logits = cur;
    }
};

} // namespace

std::unique_ptr<llm_graph_context> llama_mtp_head_graph(const llm_graph_params & params) {
    return std::make_unique<mtp_head_graph>(params);
}
