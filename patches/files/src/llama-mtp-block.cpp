#include "llama-mtp-block.h"

#include "llama-mtp-head.h"

#include <cmath>
#include <stdexcept>

llm_graph_mtp_block::llm_graph_mtp_block(const llm_graph_params & params) : llm_graph_context(params) {
    if (!layer.nextn.eh_proj) {
        throw std::runtime_error("the model's keys declare an MTP head, but its tensors are missing");
    }
}

bool llm_graph_mtp_block::supports(const llama_model & model) {
    if (model.hparams.n_layer_nextn != 1 || (model.arch != LLM_ARCH_QWEN35 && !llama_mtp_head_is_shared(model))) {
        return false;
    }
    const llama_layer & layer = model.layers[model.hparams.n_layer()];

    return layer.nextn.eh_proj && layer.wq && !layer.wq_b && !layer.wk_b && !layer.wv_b;
}

ggml_tensor * llm_graph_mtp_block::embedding_table(const llama_model & model) {
    ggml_tensor * own = model.layers[model.hparams.n_layer()].nextn.embed_tokens;

    return own ? own : model.tok_embd;
}

ggml_tensor * llm_graph_mtp_block::norm(ggml_tensor * cur, ggml_tensor * weight) const {
    return build_norm(cur, weight, nullptr, LLM_NORM_RMS, il);
}

ggml_tensor * llm_graph_mtp_block::build_block(
        ggml_tensor * embd, ggml_tensor * state, ggml_tensor * pos, const attend_fn & attend, int64_t n_last) const {
    ggml_tensor * cur = ggml_concat(ctx0, norm(embd, layer.nextn.enorm), norm(state, layer.nextn.hnorm), 0);

    cur = build_lora_mm(layer.nextn.eh_proj, cur, layer.nextn.eh_proj_s);
    cb(cur, "mtp_eh_proj", il);

    ggml_tensor * residual = cur;
    if (n_last == 1) {
        residual = ggml_view_1d(ctx0, cur, n_embd, (cur->ne[1] - 1)*cur->nb[1]);
    } else if (n_last > 1) {
        const size_t group = cur->ne[1]/n_last*cur->nb[1];

        residual = ggml_cont(ctx0, ggml_view_2d(ctx0, cur, n_embd, n_last, group, group - cur->nb[1]));
    }

    cur = ggml_add(ctx0, build_attention(norm(cur, layer.attn_norm), pos, attend, n_last), residual);
    cb(cur, "mtp_attn_residual", il);

    ggml_tensor * ffn = build_ffn(norm(cur, gated ? layer.attn_post_norm : layer.ffn_norm),
            layer.ffn_up,   nullptr, layer.ffn_up_s,
            layer.ffn_gate, nullptr, layer.ffn_gate_s,
            layer.ffn_down, nullptr, layer.ffn_down_s,
            nullptr,
            LLM_FFN_SILU, LLM_FFN_PAR, il);

    return norm(ggml_add(ctx0, ffn, cur), layer.nextn.shared_head_norm ? layer.nextn.shared_head_norm : model.output_norm);
}

ggml_tensor * llm_graph_mtp_block::build_attention(ggml_tensor * cur, ggml_tensor * pos, const attend_fn & attend, int64_t n_last) const {
    const int64_t n_k    = hparams.n_embd_head_k(il);
    const int64_t n_rows = cur->ne[1];

    const auto project = [&](ggml_tensor * w, ggml_tensor * scale, int64_t n_heads) {
        return ggml_reshape_3d(ctx0, build_lora_mm(w, cur, scale), w->ne[1]/n_heads, n_heads, n_rows);
    };

    // n_k values of each head, for the last token of each of n groups
    const auto part = [&](ggml_tensor * t, int64_t offset, int64_t n) {
        const size_t group = n_rows/n*t->nb[2];

        return ggml_view_3d(ctx0, t, n_k, t->ne[1], n, t->nb[1], n == 1 ? t->nb[2] : group, offset*t->nb[0] + group - t->nb[2]);
    };

    ggml_tensor * q_gate = project(layer.wq, layer.wq_s, hparams.n_head(il));
    ggml_tensor * k      = project(layer.wk, layer.wk_s, hparams.n_head_kv(il));
    ggml_tensor * v      = project(layer.wv, layer.wv_s, hparams.n_head_kv(il));

    ggml_tensor * q = gated ? part(q_gate, 0, n_rows) : q_gate;

    q = build_rope(norm(q, layer.attn_q_norm), pos, il);
    k = build_rope(norm(k, layer.attn_k_norm), pos, il);

    const int64_t n_out = n_last > 0 ? n_last : n_rows;
    const float   scale = gated && hparams.f_attention_scale != 0.0f ? hparams.f_attention_scale : 1.0f/sqrtf(float(n_k));

    cur = attend(n_last > 0 ? part(q, 0, n_out) : q, k, v, scale);

    if (gated) {
        cur = ggml_mul(ctx0, cur, ggml_sigmoid(ctx0, ggml_cont_2d(ctx0, part(q_gate, n_k, n_out), cur->ne[0], cur->ne[1])));
    }
    return build_lora_mm(layer.wo, cur, layer.wo_s);
}

ggml_tensor * llama_mtp_block_logits(const llm_graph_context & graph, const llama_layer & layer, ggml_tensor * cur) {
    return layer.nextn.shared_head_head ?
        graph.build_lora_mm(layer.nextn.shared_head_head, cur, layer.nextn.shared_head_head_s) :
        graph.build_lora_mm(graph.model.output, cur, graph.model.output_s);
}
