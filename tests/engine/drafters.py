"""Tiny drafters with no embedding table or output matrix, one for each graph that borrows them."""

from tools.tiny_models import EMBD, EXPERTS, FFN, VOCAB, Spec, expert_tensors, own_keys

HEADS, HEAD, RANK, STREAMS, BLOCK = 2, 64, 32, 4, 4
FFN_TENSORS = {"ffn_gate": (FFN, EMBD), "ffn_up": (FFN, EMBD), "ffn_down": (EMBD, FFN)}
NORMS = {"attn_norm": (EMBD,), "ffn_norm": (EMBD,)}
MARKOV = {"markov_w1": (VOCAB, RANK), "markov_w2": (VOCAB, RANK)}


def drafter(architecture, keys, top, block, extra=None):
    keys = own_keys({"block_count": 1, "target_layers": [1, 2, 3], **keys})
    top = {"fc": (EMBD, 3 * EMBD), "output_norm": (EMBD,), **top}
    names = top | {f"blk.0.{name}": dims for name, dims in (NORMS | block).items()}
    tensors = {f"{name}.weight": dims for name, dims in names.items()} | (extra or {})
    return Spec(architecture, keys | {"tokenizer.ggml.mask_token_id": 1}, tensors)


def attention(width):
    projections = {"attn_q": HEADS * HEAD, "attn_k": HEAD, "attn_v": HEAD}
    tensors = {name: (rows, width) for name, rows in projections.items()}
    return tensors | {"attn_output": (EMBD, HEADS * HEAD)}


def eagle3():
    block = attention(2 * EMBD) | FFN_TENSORS | {"attn_norm_2": (EMBD,)}
    return drafter("eagle3", {"target_hidden_size": EMBD}, {}, block)


def block_drafter(keys, top, block, extra=None):
    top = {"enc.output_norm": (EMBD,), **top}
    return drafter("dflash", {"block_size": BLOCK, **keys}, top, block, extra)


def dflash():
    norms = {"attn_q_norm": (HEAD,), "attn_k_norm": (HEAD,)}
    return block_drafter({}, {}, attention(EMBD) | FFN_TENSORS | norms)


def dspark_deepseek(single_pass):
    keys = {
        "attention.q_lora_rank": RANK,
        "attention.sliding_window": 32,
        "attention.output_group_count": 1,
        "attention.output_lora_rank": RANK,
        "rope.dimension_count": HEAD // 2,
        "expert_count": EXPERTS,
        "expert_used_count": 2,
        "expert_feed_forward_length": FFN,
        "expert_shared_count": 1,
        "expert_weights_scale": 1.0,
        "expert_weights_norm": True,
        "expert_gating_func": 4,
        "swiglu_clamp_exp": 10.0,
        "hyper_connection.count": STREAMS,
        "hyper_connection.sinkhorn_iterations": 4,
        "hyper_connection.epsilon": 1e-6,
        "hyper_connection.single_pass": single_pass,
    }
    block = {
        "attn_sinks": (HEADS,),
        "attn_q_a": (RANK, EMBD),
        "attn_q_a_norm": (RANK,),
        "attn_q_b": (HEADS * HEAD, RANK),
        "attn_kv": (HEAD, EMBD),
        "attn_kv_a_norm": (HEAD,),
        "attn_output_a": (RANK, HEADS * HEAD),
        "attn_output_b": (EMBD, RANK),
    }

    def mixer(name, rows, scales):
        parts = {"fn": (rows, STREAMS * EMBD), "base": (rows,), "scale": (scales,)}
        return {f"{name}_{part}": dims for part, dims in parts.items()}

    for name in ("hc_attn", "hc_ffn"):
        block |= mixer(name, (2 + STREAMS) * STREAMS, 3)
    top = MARKOV if single_pass else MARKOV | mixer("output_hc", STREAMS, 1)
    extra = expert_tensors("blk.0") | {"blk.0.exp_probs_b.bias": (EXPERTS,)}
    return block_drafter(keys, top, block, extra)


def dspark_mistral():
    rope = HEAD - RANK
    keys = {
        "attention.kv_lora_rank": RANK,
        "attention.value_length": RANK,
        "attention.key_length_mla": HEAD,
        "attention.value_length_mla": HEAD,
        "attention.sliding_window": 32,
        "rope.dimension_count": rope,
    }
    block = {
        "attn_q": (HEADS * HEAD, EMBD),
        "attn_kv_a_mqa": (RANK + rope, EMBD),
        "attn_kv_a_norm": (RANK,),
        "attn_k_b": (HEADS, RANK, HEAD - rope),
        "attn_v_b": (HEADS, HEAD, RANK),
        "attn_output": (EMBD, HEADS * HEAD),
    }
    return block_drafter(keys, MARKOV | {"mask_embd": (BLOCK - 1, EMBD)}, block | FFN_TENSORS)


DRAFTERS = {
    "eagle3": ("draft-eagle3", eagle3()),
    "dflash": ("draft-dflash", dflash()),
    "dspark-deepseek4": ("draft-dspark", dspark_deepseek(single_pass=False)),
    "dspark-deepseek41": ("draft-dspark", dspark_deepseek(single_pass=True)),
    "dspark-mistral": ("draft-dspark", dspark_mistral()),
}
