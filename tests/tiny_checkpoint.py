"""A one-layer Llama as a checkpoint of two shards. It has the same bytes on every machine."""

import hashlib
import json
import math
from pathlib import Path

import numpy as np

WIDTH = 256
LETTERS = "▁abcdefghijklmnopqrstuvwxyz"
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *LETTERS, "ab", "▁a"]
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
INDEX = "model.safetensors.index.json"

_MATRICES = [*(f"self_attn.{x}" for x in "qkvo"), *(f"mlp.{x}" for x in ("gate", "up", "down"))]
_NORMS = ["layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"]
_SHAPES = [
    {f"model.layers.0.{name}_proj.weight": (WIDTH, WIDTH) for name in _MATRICES},
    {f"model.{name}.weight": (WIDTH,) for name in _NORMS}
    | {"model.embed_tokens.weight": (len(TOKENS), WIDTH)},
]
_DOCUMENTS = {
    "config.json": {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": len(TOKENS),
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
    },
    "tokenizer.json": {
        "version": "1.0",
        "added_tokens": [],
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "unk_token": "<unk>",
            "vocab": {token: number for number, token in enumerate(TOKENS)},
            "merges": ["a b", "▁ a"],
        },
    },
    "tokenizer_config.json": {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "unk_token": "<unk>",
        "bos_token": "<s>",
        "eos_token": "</s>",
    },
    INDEX: {"weight_map": {name: SHARDS[i] for i in (0, 1) for name in _SHAPES[i]}},
}


def weights(name: str, shape: tuple[int, ...]) -> np.ndarray:
    noise = np.frombuffer(hashlib.shake_128(name.encode()).digest(math.prod(shape)), np.int8)
    return (noise / 1024).astype("<f2").reshape(shape)


def write(folder: Path) -> Path:
    folder.mkdir(parents=True)
    for name, document in _DOCUMENTS.items():
        (folder / name).write_text(json.dumps(document))
    (folder / "README.md").write_bytes(b"---\nlicense: mit\n---\n")
    (folder / "chat_template.jinja").write_bytes(b"{{ messages[0].content }}\n")
    for shard, shapes in zip(SHARDS, _SHAPES, strict=True):
        table, data = {}, b""
        for name, shape in shapes.items():
            start, data = len(data), data + weights(name, shape).tobytes()
            table[name] = {"dtype": "F16", "shape": shape, "data_offsets": [start, len(data)]}
        header = json.dumps(table).encode()
        (folder / shard).write_bytes(len(header).to_bytes(8, "little") + header + data)
    return folder


def change(path: Path, **values) -> None:
    path.write_text(json.dumps(json.loads(path.read_text()) | values))
