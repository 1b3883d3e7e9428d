"""A tiny model's keys and shapes, and the random numbers that fill them."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

import gguf
import numpy as np
from numpy.typing import NDArray

from gguf_graft.format.heads import split_name
from gguf_graft.surgery.layers import PER_LAYER
from tools.sapling.export import add_tokenizer

EMBD, FFN, VOCAB, BLOCKS, EXPERTS = 128, 128, 512, 4, 4

Dims = tuple[int, ...]
Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Spec:
    """A model without its numbers. `{arch}` in a key stands for the architecture."""

    architecture: str
    keys: Mapping[str, object]
    tensors: Mapping[str, Dims]
    """Shapes as numpy gives them, rows first."""
    values: Mapping[str, Floats] = field(default_factory=dict)
    """Tensors that are not to be random."""

    def value(self, name: str) -> Floats:
        if name in self.values:
            return self.values[name]
        dims = self.tensors[name]
        noise = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(dims, np.float32)
        if "norm" in name or name.endswith("ssm_a"):
            return np.float32(1 if "norm" in name else -1) + noise / 10
        return noise / np.float32(dims[-1] ** 0.5)

    def write(self, path: Path) -> Path:
        writer = gguf.GGUFWriter(path, self.architecture)
        for key, value in self.keys.items():
            kind = gguf.GGUFValueType.get_type(value)
            if kind == gguf.GGUFValueType.INT32:  # the loader wants single integers unsigned
                kind = gguf.GGUFValueType.UINT32
            writer.add_key_value(key.format(arch=self.architecture), value, kind)
        add_tokenizer(writer, VOCAB)
        for name in self.tensors:
            writer.add_tensor(name, self.value(name))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def own_keys(values: Mapping[str, object]) -> dict[str, object]:
    """The keys that every model needs, and `values`, all under the architecture's name."""
    common = {
        "context_length": 2048,
        "embedding_length": EMBD,
        "feed_forward_length": FFN,
        "attention.head_count": 2,
        "attention.head_count_kv": 1,
        "attention.key_length": 64,
        "attention.value_length": 64,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.dimension_count": 64,
    }
    return {f"{{arch}}.{key}": value for key, value in {**common, **values}.items()}


def expert_tensors(block: str) -> dict[str, Dims]:
    """A router, routed experts and a shared one."""
    tensors: dict[str, Dims] = {f"{block}.ffn_gate_inp.weight": (EXPERTS, EMBD)}
    for part, dims in (("gate", (FFN, EMBD)), ("up", (FFN, EMBD)), ("down", (EMBD, FFN))):
        tensors[f"{block}.ffn_{part}_exps.weight"] = (EXPERTS, *dims)
        tensors[f"{block}.ffn_{part}_shexp.weight"] = dims
    return tensors


def _depth(spec: Spec) -> int:
    blocks, head = (spec.keys[f"{{arch}}.{k}"] for k in ("block_count", "nextn_predict_layers"))
    return cast(int, blocks) - cast(int, head)


def headless(spec: Spec) -> Spec:
    """The trunk alone."""
    depth = _depth(spec)
    keys = {**spec.keys, "{arch}.block_count": depth}
    del keys["{arch}.nextn_predict_layers"]
    for key in (f"{{arch}}.{suffix}" for suffix in PER_LAYER):
        if isinstance(values := keys.get(key), list):
            keys[key] = values[:depth]
    kept = {name: dims for name, dims in spec.tensors.items() if (split_name(name)[0] or 0) < depth}
    return replace(spec, keys=keys, tensors=kept)


def with_draft_vocabulary(spec: Spec, tokens: Sequence[int], table: bool = True) -> Spec:
    """With a head that drafts only `tokens`. Without its `table` it is a donor, and cannot load."""
    block = f"blk.{_depth(spec)}.nextn"
    values = {f"{block}.d2t": cast(Floats, np.array(tokens, np.int32))}
    if table:
        matrix = "output.weight" if "output.weight" in spec.tensors else "token_embd.weight"
        values[f"{block}.shared_head_head.weight"] = spec.value(matrix)[list(tokens)]
    shapes = {name: value.shape for name, value in values.items()}
    return replace(spec, tensors={**spec.tensors, **shapes}, values={**spec.values, **values})


def rotated(spec: Spec) -> Spec:
    """The same model, with its embedding table and output matrix stored in a Hadamard basis."""
    hadamard = np.ones((1, 1), np.float32)
    while len(hadamard) < EMBD:
        hadamard = np.block([[hadamard, hadamard], [hadamard, -hadamard]]) * np.float32(0.5**0.5)
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), EMBD)
    keys = {
        "version": 1,
        "block_size": EMBD,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "explicit",
        "weight_names": ["output.weight"],
        "sign_widths": [EMBD],
        "sign_values": [int(sign) for sign in signs],
        "inverse_weight_names": ["token_embd.weight"],
    }
    tables = {n: spec.value(n) * signs @ hadamard for n in ("token_embd.weight", "output.weight")}
    prefixed = {f"prism.hadamard.{key}": value for key, value in keys.items()}
    return replace(spec, keys={**spec.keys, **prefixed}, values={**spec.values, **tables})
