"""One tiny model for each architecture that has an MTP graph in graft's build of llama.cpp."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from tools.sapling.shapes import Shape
from tools.tiny_models.spec import (
    BLOCKS,
    EMBD,
    EXPERTS,
    FFN,
    VOCAB,
    Dims,
    Spec,
    expert_tensors,
    own_keys,
)

# The tensors of a block, without `blk.N.` and, unless they end in `.bias`, without `.weight`.
Block = Mapping[str, Dims]

HEAD, RANK, STREAMS = 64, 64, 4  # an attention head's width, low ranks, hyper-connections

MOE_KEYS = {
    "expert_count": EXPERTS,
    "expert_used_count": 2,
    "expert_feed_forward_length": FFN,
    "expert_shared_count": 1,
    "expert_shared_feed_forward_length": FFN,
    "expert_gating_func": 2,
    "leading_dense_block_count": 0,
}
MLA_KEYS = {
    "attention.q_lora_rank": RANK,
    "attention.kv_lora_rank": RANK,
    "attention.key_length": RANK + HEAD,
    "attention.value_length": RANK,
    "attention.key_length_mla": 2 * HEAD,
    "attention.value_length_mla": HEAD,
}
INDEXER_KEYS = {
    "attention.indexer.head_count": 2,
    "attention.indexer.key_length": 2 * HEAD,
    "attention.indexer.top_k": 8,
}
STREAM_KEYS = {
    "hyper_connection.count": STREAMS,
    "hyper_connection.sinkhorn_iterations": 2,
    "hyper_connection.epsilon": 1e-6,
}

MOE = {n[1:].removesuffix(".weight"): dims for n, dims in expert_tensors("").items()}
ROUTED = {name: dims for name, dims in MOE.items() if "shexp" not in name}
DENSE = {"ffn_gate": (FFN, EMBD), "ffn_up": (FFN, EMBD), "ffn_down": (EMBD, FFN)}
BIAS = {"exp_probs_b.bias": (EXPERTS,)}
NEXTN = {"nextn.eh_proj": (EMBD, 2 * EMBD), "nextn.enorm": (EMBD,), "nextn.hnorm": (EMBD,)}
QK_NORMS = {"attn_q_norm": (HEAD,), "attn_k_norm": (HEAD,)}
LOW_RANK_QUERY = {"attn_q_a": (RANK, EMBD), "attn_q_a_norm": (RANK,), "attn_kv_a_norm": (RANK,)}
INDEXER = {
    "indexer.k_norm": (2 * HEAD,),
    "indexer.k_norm.bias": (2 * HEAD,),
    "indexer.proj": (2, EMBD),
    "indexer.attn_k": (2 * HEAD, EMBD),
    "indexer.attn_q_b": (4 * HEAD, RANK),
}
MIXERS = {
    f"hc_{place}_{part}": dims
    for place in ("attn", "ffn")
    for part, dims in (("fn", (24, STREAMS * EMBD)), ("base", (24,)), ("scale", (3,)))
}


def norms(*names: str) -> dict[str, Dims]:
    return {f"{name}_norm": (EMBD,) for name in names}


def attention(heads: int = 2, kv_heads: int = 1) -> dict[str, Dims]:
    shapes = {"attn_k": (kv_heads * HEAD, EMBD), "attn_v": (kv_heads * HEAD, EMBD)}
    return {"attn_q": (heads * HEAD, EMBD), **shapes, "attn_output": (EMBD, heads * HEAD)}


def latent_attention(rope: int = HEAD) -> dict[str, Dims]:
    return {
        **LOW_RANK_QUERY,
        "attn_q_b": (4 * HEAD, RANK),
        "attn_kv_a_mqa": (RANK + rope, EMBD),
        "attn_k_b": (2, RANK, 2 * HEAD - rope),
        "attn_v_b": (2, HEAD, RANK),
        "attn_output": (EMBD, 2 * HEAD),
    }


def assemble(
    architecture: str,
    keys: Mapping[str, object],
    trunk: list[Block],
    head: list[Block],
    outside: Block | None = None,
    head_norm: str | None = "nextn.shared_head",
) -> Spec:
    tables = {"token_embd": (VOCAB, EMBD), "output": (VOCAB, EMBD)}
    tensors = {**tables, **(outside or norms("output"))}
    last = norms(head_norm) if head_norm else {}
    for index, block in enumerate([*trunk, *({**NEXTN, **last, **block} for block in head)]):
        tensors |= {f"blk.{index}.{name}": dims for name, dims in block.items()}
    bare = (".bias", ".ssm_a", ".ssm_d")
    named = {name if name.endswith(bare) else f"{name}.weight": d for name, d in tensors.items()}
    counts = {"block_count": len(trunk) + len(head), "nextn_predict_layers": len(head)}
    return Spec(architecture, own_keys({**counts, **MOE_KEYS, **keys}), named)


def qwen(architecture: str) -> Spec:
    """Three delta-net blocks, one of attention, and the head."""
    shape = Shape(BLOCKS, EMBD, FFN, 2, 1, 1, 2, VOCAB, 2048, EMBD, head_dim=64, state=32)
    keys: dict[str, object] = {
        "block_count": BLOCKS + 1,
        "nextn_predict_layers": 1,
        "full_attention_interval": 4,
        "ssm.conv_kernel": 4,
        "ssm.state_size": shape.state,
        "ssm.group_count": shape.k_heads,
        "ssm.time_step_rank": shape.v_heads,
        "ssm.inner_size": shape.inner,
    }
    tensors = shape.tensors(head=True)
    if architecture != "qwen35":
        keys |= {"expert_count": EXPERTS, "expert_used_count": 2, "expert_feed_forward_length": FFN}
        keys["expert_shared_feed_forward_length"] = FFN
        tensors = {name: dims for name, dims in tensors.items() if ".ffn_" not in name}
        for block in range(BLOCKS + 1):
            tensors |= expert_tensors(f"blk.{block}")
            tensors[f"blk.{block}.ffn_gate_inp_shexp.weight"] = (EMBD,)
    if architecture == "qwen3next":
        for block in filter(shape.is_recurrent, range(BLOCKS)):
            del tensors[f"blk.{block}.ssm_alpha.weight"], tensors[f"blk.{block}.ssm_beta.weight"]
            tensors[f"blk.{block}.ssm_ba.weight"] = (2 * shape.v_heads, EMBD)
    else:
        keys["rope.dimension_sections"] = [11, 11, 10, 0]
    return Spec(architecture, own_keys(keys), tensors)


def qwen4exp() -> Spec:
    """Hyper-connections in place of norms; the head has an output mixer of its own."""

    def mixer(name: str) -> dict[str, Dims]:
        wide = STREAMS * EMBD
        return {
            f"{name}_norm": (STREAMS, EMBD),
            f"{name}_down": (32, wide),
            f"{name}_up": (wide, 32),
        }

    common = {**MOE, **mixer("hc_attn"), **mixer("hc_ffn"), "ffn_gate_inp_shexp": (EMBD,)}
    common |= {f"hc_{place}_inject": (STREAMS, STREAMS * EMBD) for place in ("attn", "ffn")}
    full = {**common, **attention(), **QK_NORMS, "attn_q": (4 * HEAD, EMBD)}
    full |= {"indexer.q_proj": (4 * HEAD, EMBD), "indexer.k_proj": (2 * HEAD, EMBD)}
    full |= {"indexer.q_norm": (2 * HEAD,), "indexer.k_norm": (2 * HEAD,)}
    parent = qwen("qwen35")
    delta = common | {
        name.removeprefix("blk.0.").removesuffix(".weight"): dims
        for name, dims in parent.tensors.items()
        if name.startswith(("blk.0.ssm_", "blk.0.attn_qkv", "blk.0.attn_gate"))
    }
    keys = {
        k.removeprefix("{arch}."): v for k, v in parent.keys.items() if "ssm" in k or "rope" in k
    }
    keys |= {**INDEXER_KEYS, **STREAM_KEYS, "hyper_connection.low_rank": 32}
    keys |= {
        "attention.recurrent_layers": [True, False, False],
        "attention.compress_ratios": [0, 4, 4],
    }
    head = {**full, **mixer("nextn.hc_head"), "nextn.hnorm": (STREAMS, EMBD)}
    return assemble("qwen4exp", keys, [delta, full], [head], mixer("output_hc"), head_norm=None)


def glm4moe() -> Spec:
    """The head comes with vocabulary tables of its own, as GLM's do."""
    block = {**attention(), **norms("attn", "post_attention"), **MOE, **BIAS}
    tables = {"nextn.embed_tokens": (VOCAB, EMBD), "nextn.shared_head_head": (VOCAB, EMBD)}
    return assemble("glm4moe", {}, [block] * 2, [{**block, **tables}])


def windowed(architecture: str) -> Spec:
    """Three head blocks, whose attention is wider than the trunk's."""
    heads, kv_heads = [2, 2, 4, 4, 4], [1, 1, 2, 2, 2]
    keys = {
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.sliding_window": 8,
        "attention.sliding_window_pattern": [False, True, True, True, True],
        "swiglu_clamp_exp": [0.0, 7.0, 0.0, 0.0, 0.0],
    }
    blocks = [
        {
            "attn_qkv": ((q + 2 * kv) * HEAD, EMBD),
            "attn_output": (EMBD, q * HEAD),
            **norms("attn", "ffn"),
        }
        for q, kv in zip(heads, kv_heads, strict=True)
    ]
    trunk: list[Block] = [{**block, **ROUTED} for block in blocks[:2]]
    return assemble(architecture, keys, trunk, [{**block, **DENSE} for block in blocks[2:]])


def hy_v3() -> Spec:
    block = {**attention(), **QK_NORMS, **norms("attn", "ffn"), **MOE}
    return assemble("hy_v3", {}, [block] * 2, [block] * 2)


def mellum() -> Spec:
    keys = {"attention.sliding_window": 8, "attention.sliding_window_pattern": [True, False, True]}
    block = {**attention(), **QK_NORMS, **norms("attn", "ffn"), **ROUTED}
    return assemble("mellum", keys, [block] * 2, [block])


def cohere2moe() -> Spec:
    """Its converter leaves the head out of the window pattern."""
    keys = {"attention.sliding_window": 8, "attention.sliding_window_pattern": [False, True]}
    block = {**attention(), **norms("attn"), **MOE}
    return assemble("cohere2moe", {**keys, "logit_scale": 1.0}, [block] * 2, [block])


def nemotron_h_moe() -> Spec:
    """A Mamba block, an attention block and an expert block, told apart by per-layer arrays."""
    keys = {
        "attention.head_count_kv": [0, 1, 0, 1],
        "feed_forward_length": [0, 0, FFN, FFN],
        "attention.layer_norm_epsilon": 1e-6,
        "ssm.conv_kernel": 4,
        "ssm.inner_size": EMBD,
        "ssm.state_size": 32,
        "ssm.time_step_rank": 2,
        "ssm.group_count": 1,
    }
    mamba = {
        "ssm_in": (2 * EMBD + 66, EMBD),
        "ssm_conv1d": (EMBD + 64, 4),
        "ssm_conv1d.bias": (EMBD + 64,),
        "ssm_dt.bias": (2,),
        "ssm_a": (2, 1),
        "ssm_d": (2, 1),
        "ssm_norm": (1, EMBD),
        "ssm_out": (EMBD, EMBD),
    }
    experts = {**{n: d for n, d in MOE.items() if "gate" not in n or "inp" in n}, **BIAS}
    trunk: list[Block] = [{**norms("attn"), **block} for block in (mamba, attention(), experts)]
    head = {**norms("attn", "post_attention"), **attention(), **experts}
    return assemble("nemotron_h_moe", keys, trunk, [head])


def latent(architecture: str) -> Spec:
    """DeepSeek's latent attention, alone or with an indexer or hyper-connections."""
    keys: dict[str, object] = {**MLA_KEYS}
    head = {**latent_attention(), **norms("attn", "ffn"), **MOE, **BIAS}
    if architecture in ("deepseek32", "glm-dsa"):
        keys |= {**INDEXER_KEYS, "attention.indexer.types": [True, True]}
        head |= INDEXER
    if architecture == "xing4_0":
        return assemble(architecture, keys | STREAM_KEYS, [{**head, **MIXERS}] * 2, [head])
    return assemble(architecture, keys, [head] * 2, [head])


def hybrid_latent(architecture: str) -> Spec:
    """One block of Kimi delta attention, one of latent attention, and the head."""
    keys = {**MLA_KEYS, "ssm.conv_kernel": 4, "kda.head_dim": HEAD, "kda.gate_lower_bound": -5.0}
    keys |= {"attention.head_count_kv": [0, 1, 1], "swiglu_clamp_exp": [0.0, 7.0, 4.0]}
    common = {**norms("attn", "ffn"), **MOE, **BIAS}
    delta = {**common, **attention(2, 2), **{f"ssm_conv1d_{x}": (EMBD, 1, 4) for x in "qkv"}}
    delta |= {"ssm_beta": (2, EMBD), "ssm_dt.bias": (EMBD,), "ssm_norm": (HEAD,)}
    if architecture == "bailingmoe3":
        delta |= {"ssm_f_a": (EMBD, EMBD), "ssm_g_a": (EMBD, EMBD), "ssm_a": (2, 1)}
        full = {**common, **latent_attention(), "attn_gate": (2, EMBD)}
        return assemble(architecture, keys, [delta, full], [full], head_norm="layer_output")
    keys |= {**INDEXER_KEYS, **STREAM_KEYS, "attention.indexer.kpool": 4}
    keys |= {"rope.dimension_count": 0, "attention.key_length": RANK}
    for gate in "fg":
        delta |= {f"ssm_{gate}_a": (HEAD, EMBD), f"ssm_{gate}_b": (EMBD, HEAD)}
    full = {**common, **latent_attention(rope=0), **INDEXER}
    full |= {"indexer_compressor_gate": (2 * HEAD, EMBD), "indexer_compressor_ape": (4, 2 * HEAD)}
    trunk: list[Block] = [{**delta, "ssm_a": (2,), **MIXERS}, {**full, **MIXERS}]
    return assemble(architecture, keys, trunk, [full])


def deepseek4() -> Spec:
    keys = {
        **INDEXER_KEYS,
        **STREAM_KEYS,
        "rope.dimension_count": HEAD // 2,
        "attention.q_lora_rank": RANK,
        "attention.sliding_window": 8,
        "attention.output_group_count": 1,
        "attention.output_lora_rank": RANK,
        "attention.compress_rope_freq_base": 1e4,
        "attention.compress_ratios": [4, 128, 0],
        "swiglu_clamp_exp": [7.0, 7.0, 4.0],
        "expert_gating_func": 4,
        "expert_weights_scale": 1.0,
        "expert_weights_norm": True,
        "hash_layer_count": 0,
    }
    block = {**LOW_RANK_QUERY, **norms("attn", "ffn"), **MOE, **BIAS, **MIXERS}
    block |= {"attn_q_b": (2 * HEAD, RANK), "attn_sinks": (2,)}
    block |= {"attn_kv": (HEAD, EMBD)}
    block |= {"attn_output_a": (1, RANK, 2 * HEAD), "attn_output_b": (EMBD, RANK)}
    outside = {"output_hc_fn": (STREAMS, STREAMS * EMBD), "output_hc_base": (STREAMS,)}
    outside |= {"output_hc_scale": (1,), **norms("output")}

    def compressor(name: str, head: int, ratio: int) -> dict[str, Dims]:
        width = head * (2 if ratio == 4 else 1)
        shapes = {"kv": (width, EMBD), "gate": (width, EMBD), "ape": (ratio, width)}
        return {f"{name}_compressor_{part}": d for part, d in {**shapes, "norm": (head,)}.items()}

    indexer = {name: INDEXER[name] for name in ("indexer.proj", "indexer.attn_q_b")}
    sparse = {
        **block,
        **compressor("attn", HEAD, 4),
        **compressor("indexer", 2 * HEAD, 4),
        **indexer,
    }
    trunk: list[Block] = [sparse, {**block, **compressor("attn", HEAD, 128)}]
    return assemble("deepseek4", keys, trunk, [block], outside)


def shared(architecture: str, tied: bool | None = None) -> Spec:
    """Two blocks, and a head in the shared layout whose feed-forward is wider than theirs.

    Unless `tied` says otherwise, qwen3 and gemma3 use their embedding table as output matrix.
    """
    block = {**attention(), **norms("attn", "ffn")}
    head = {**block, **QK_NORMS, "ffn_gate": (2 * FFN, EMBD), "ffn_up": (2 * FFN, EMBD)}
    head["ffn_down"] = (EMBD, 2 * FFN)
    biases = {f"attn_{part}.bias": block[f"attn_{part}"][:1] for part in "qkv"}
    block |= {
        "llama": DENSE,
        "qwen2": {**DENSE, **biases},
        "qwen3": {**DENSE, **QK_NORMS},
        "qwen3moe": {**ROUTED, **QK_NORMS},
        "gemma3": {**DENSE, **QK_NORMS, **norms("post_attention", "post_ffw")},
    }[architecture]
    keys: dict[str, object] = {"block_count": 3, "nextn_predict_layers": 1, "rope.freq_base": 1e5}
    if architecture == "qwen3moe":
        keys |= {"expert_count": EXPERTS, "expert_used_count": 2, "expert_feed_forward_length": FFN}
    if architecture == "gemma3":  # by this period alone, the head would get a window too
        keys |= {"attention.sliding_window": 8, "attention.sliding_window_pattern": 2}
    spec = assemble(architecture, {}, [block] * 2, [head])
    tensors = dict(spec.tensors)
    if architecture in ("qwen3", "gemma3") if tied is None else tied:
        del tensors["output.weight"]
    return replace(spec, keys=own_keys(keys), tensors=tensors)


SHARED = ("llama", "qwen2", "qwen3", "qwen3moe", "gemma3")
_SINGLE = (cohere2moe, deepseek4, glm4moe, hy_v3, mellum, nemotron_h_moe, qwen4exp)

FAMILIES: dict[str, Callable[[], Spec]] = {
    **{name: partial(qwen, name) for name in ("qwen35", "qwen35moe", "qwen3next")},
    **{name: partial(windowed, name) for name in ("mimo2", "step35")},
    **{name: partial(latent, name) for name in ("deepseek2", "deepseek32", "glm-dsa", "xing4_0")},
    **{name: partial(hybrid_latent, name) for name in ("bailingmoe3", "glm5-next")},
    **{name: partial(shared, name) for name in SHARED},
    **{make.__name__: make for make in _SINGLE},
}
