"""Tiny Qwen3.5-family checkpoints, and what llama.cpp's own converter makes of them.

`python -m tests.qwen_checkpoints LLAMA_CPP FOLDER` writes NAME/, NAME-mtp.gguf (the converter's
`--mtp`) and NAME.gguf, the whole model. It is a program so that PyTorch is imported
once, and never by a process that runs graft. Names and shapes come from transformers' models.
"""

import json
import runpy
import shutil
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

TOKENIZER = Path(__file__).parents[1] / "tools/sapling/tokenizer.json"
WIDTH = 64
COMMON = {
    "vocab_size": 4128,  # more rows than tokens, as in the real ones
    "hidden_size": WIDTH,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "eos_token_id": 2,
}
ROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
QWEN35 = {"mtp_num_hidden_layers": 1, "rope_parameters": ROPE | {"mrope_section": [2, 1, 1]}}
DENSE = QWEN35 | {"intermediate_size": 160}
EXPERTS = {
    "num_experts": 12,  # over ten, so that the order of their names is not that of their numbers
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 96,
}


def weights(model_name: str, settings: dict) -> tuple[dict, dict]:
    model_class = getattr(transformers, model_name)
    config = model_class.config_class(**COMMON, **settings)
    with torch.device("meta"):
        shapes = {name: value.shape for name, value in model_class(config).state_dict().items()}
    if config.tie_word_embeddings:
        del shapes["lm_head.weight"]
    for name in [name for name in shapes if name.startswith("model.layers.1.")]:
        shapes[name.replace("model.layers.1.", "mtp.layers.0.")] = shapes[name]
    shapes["mtp.fc.weight"] = (WIDTH, 2 * WIDTH)
    for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        shapes[f"mtp.{norm}.weight"] = (WIDTH,)
    tensors = {name: 0.1 * torch.randn(shape) for name, shape in shapes.items()}
    tensors["mtp.pre_fc_norm_embedding.weight"] -= 0.44
    return config.to_dict() | {"architectures": [model_name]}, tensors


def multimodal(config: dict, tensors: dict) -> tuple[dict, dict]:
    [text_only] = config.pop("architectures")
    outer = {
        "architectures": [text_only.replace("CausalLM", "ConditionalGeneration")],
        "model_type": config["model_type"].removesuffix("_text"),
        "text_config": config,
    }
    tensors = {name.replace("model.", "model.language_model."): t for name, t in tensors.items()}
    return outer, tensors | {"model.visual.pos_embed.weight": torch.randn(8, 8)}


def within_model(config: dict, tensors: dict) -> tuple[dict, dict]:
    return config, {name.replace("mtp.", "model.mtp."): value for name, value in tensors.items()}


def expert_by_expert(config: dict, tensors: dict) -> tuple[dict, dict]:
    for name in [name for name in tensors if ".experts." in name]:
        path, _, stack = name.rpartition(".")
        parts = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
        for number, expert in enumerate(tensors.pop(name)):
            for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
                tensors[f"{path}.{number}.{part}.weight"] = matrix.clone()
    return config, tensors


def save(folder: Path, config: dict, tensors: dict, dtype, split: bool) -> None:
    """Split, the head shares two shards with the trunk's layers, and two shards have none of it."""

    def shard(name: str) -> str:
        number = 1 if "embed_tokens" in name or "lm_head" in name else 3 + ("mlp" in name)
        number = 2 if "linear_attn" in name else number
        return f"model-{number:05}-of-00004.safetensors" if split else "model.safetensors"

    folder.mkdir()
    tensors = {name: value.to(dtype) for name, value in tensors.items()}
    places = {name: shard(name) for name in tensors}
    for file in set(places.values()):
        own = {name: value for name, value in tensors.items() if places[name] == file}
        save_file(own, folder / file, {"format": "pt"})
    if split:
        size = sum(value.nbytes for value in tensors.values())
        index = {"metadata": {"total_size": size}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(TOKENIZER, folder)
    extra = {"4096": {"content": "<|audio_pad|>", "special": True, "normalized": False}}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "added_tokens_decoder": extra}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def main(source: Path, out: Path) -> None:
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    from conversion.base import TextModel

    # The converter knows a tokenizer by a hash of its output, and ours is in no list.
    TextModel.get_vocab_base_pre = lambda *_: "qwen35"

    def convert(name: str, file: str, kind: str, *options: str) -> None:
        script = str(source / "convert_hf_to_gguf.py")
        sys.argv = [script, str(out / name), "--outfile", str(out / file), "--outtype", kind]
        sys.argv += options
        runpy.run_path(script, run_name="__main__")

    torch.manual_seed(0)
    tied = DENSE | {"tie_word_embeddings": True}
    following = EXPERTS | {"rope_parameters": ROPE}
    checkpoints = {
        "dense": (multimodal(*weights("Qwen3_5ForCausalLM", DENSE)), "bf16", True),
        "tied": (within_model(*weights("Qwen3_5ForCausalLM", tied)), "f16", False),
        "moe": (multimodal(*weights("Qwen3_5MoeForCausalLM", QWEN35 | EXPERTS)), "bf16", True),
        "next": (expert_by_expert(*weights("Qwen3NextForCausalLM", following)), "f32", True),
    }
    types = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
    for name, (content, kind, split) in checkpoints.items():
        save(out / name, *content, types[kind], split)
        convert(name, f"{name}.gguf", kind)
    for name, (_, kind, _) in checkpoints.items():  # last, since --mtp stays set on a class
        convert(name, f"{name}-mtp.gguf", kind, "--mtp")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
