"""Small GGUF files for tests, written with `struct` alone so that they check our codec."""

import hashlib
import math
import os
import random
import shutil
import struct
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest

from gguf_graft import assets, extract
from gguf_graft.storage import open_model

SAMPLES = Path(__file__).parent / "samples" / "surgery"
DONOR, TRUNK = assets.SAPLING_DONOR, assets.SAPLING_TRUNK
TRUNKS = {k: TRUNK.with_name(f"sapling-trunk-{k}.gguf") for k in ("PTQ1_0", "PQ2_0", "Q2_0")}

# A value is (code, item) or (code, [items]), with struct's codes and "s" for a string.
TYPE_IDS = {code: number for number, code in enumerate("BbHhIif?s Qqd") if code != " "}
F32, F16, Q8_0, Q2_0, I8, I32, PQ2_0, UNKNOWN = 0, 1, 8, 42, 24, 26, 142, 156
WIDTH, TOKENS = 32, 40


def opt_in(variable: str, reason: str):
    """Mark a test that runs only when `variable` is set."""
    return pytest.mark.skipif(not os.environ.get(variable), reason=f"{reason}; set {variable}=1")


def on_platforms(*programs: str):
    """Mark a test that takes builds of its own, or needs these programs."""
    if missing := [name for name in programs if not shutil.which(name)]:
        return pytest.mark.skip(reason=f"needs {' and '.join(missing)}")
    return opt_in("GRAFT_TEST_PLATFORMS", "takes long")


def sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def listing(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.iterdir())


def floats(name: str, shape, order="<"):
    """An F32 tensor of positive values that depend on its name."""
    rng, count = random.Random(name), math.prod(shape)
    return shape, F32, struct.pack(f"{order}{count}f", *(rng.random() for _ in range(count)))


@dataclass
class File:
    keys: dict = field(default_factory=dict)
    tensors: dict = field(default_factory=dict)  # name: (shape, type id, bytes)
    order: str = "<"
    version: int = 3
    fill: bytes = b"\0"
    final_padding: int | None = None  # at most this much; None for all of it
    trailer: bytes = b""

    def _string(self, text) -> bytes:
        raw = text.encode() if isinstance(text, str) else text
        return struct.pack(f"{self.order}Q", len(raw)) + raw

    def _value(self, code, value) -> bytes:
        items = value if isinstance(value, list) else [value]
        kind = struct.pack(f"{self.order}I", TYPE_IDS[code])
        if items is value:
            kind = struct.pack(f"{self.order}IIQ", 9, TYPE_IDS[code], len(items))
        if code == "s":
            return kind + b"".join(map(self._string, items))
        return kind + struct.pack(f"{self.order}{len(items)}{code}", *items)

    def _padding(self, size: int) -> bytes:
        return self.fill * (-size % self.keys.get("general.alignment", ("I", 32))[1])

    def header(self) -> bytes:
        counts = self.version, len(self.tensors), len(self.keys)
        parts, offset = [b"GGUF", struct.pack(f"{self.order}IQQ", *counts)], 0
        parts += [self._string(key) + self._value(*value) for key, value in self.keys.items()]
        for name, (shape, kind, data) in self.tensors.items():
            row = struct.pack(f"{self.order}I{len(shape)}QIQ", len(shape), *shape, kind, offset)
            parts.append(self._string(name) + row)
            offset += len(data) + len(self._padding(len(data)))
        return b"".join(parts)

    def encode(self) -> bytes:
        pieces = [self.header(), *(data for _, _, data in self.tensors.values())]
        parts = [part for piece in pieces for part in (piece, self._padding(len(piece)))]
        return b"".join([*parts[:-1], parts[-1][: self.final_padding], self.trailer])

    def write(self, path: Path) -> Path:
        path.write_bytes(self.encode())
        return path

    def split(self, *counts: int) -> list["File"]:
        """Shards as llama-gguf-split makes them: `counts` tensors in each, the rest in the last."""
        rows, shards = list(self.tensors.items()), []
        shared = {k: v for k, v in self.keys.items() if k == "general.alignment"}
        for index, count in enumerate((*counts, len(rows))):
            keys = (shared if index else self.keys) | {
                "split.no": ("H", index),
                "split.count": ("H", len(counts) + 1),
                "split.tensors.count": ("i", len(self.tensors)),
            }
            shards.append(replace(self, keys=keys, tensors=dict(rows[:count])))
            rows = rows[count:]
        return shards

    def write_split(self, stem: Path, *counts: int) -> list[Path]:
        return [
            shard.write(stem.with_name(f"{stem.name}-{number:05}-of-{len(counts) + 1:05}.gguf"))
            for number, shard in enumerate(self.split(*counts), 1)
        ]


def model(blocks=2, head=0, arch="qwen35", width=WIDTH, tokens=TOKENS, keys=None, **options):
    """The outline of a model: enough for surgery, not for llama.cpp.

    In `keys`, a leading dot stands for the architecture.
    """
    all_keys = {
        "general.architecture": ("s", arch),
        "general.name": ("s", "Outline"),
        ".block_count": ("I", blocks + head),
        **({".nextn_predict_layers": ("I", head)} if head else {}),
        ".embedding_length": ("I", width),
        ".attention.head_count_kv": ("I", 2),
        "tokenizer.ggml.tokens": ("s", [f"t{i}" for i in range(tokens)]),
        **(keys or {}),
    }
    shapes = {"token_embd.weight": (width, tokens), "output.weight": (width, tokens)}
    for block in range(blocks + head):
        shapes[f"blk.{block}.attn_q.weight"] = (width, 3)
        if block >= blocks:
            shapes[f"blk.{block}.nextn.eh_proj.weight"] = (2 * width, 4)
            shapes[f"blk.{block}.nextn.enorm.weight"] = (width,)
        shapes[f"blk.{block}.attn_norm.weight"] = (5,)  # 20 bytes, so it needs padding
    order = options.get("order", "<")
    return File(
        {arch + key if key.startswith(".") else key: value for key, value in all_keys.items()},
        {name: floats(name, shape, order) for name, shape in shapes.items()},
        **options,
    )


def draft_vocabulary(tokens, order="<"):
    return (len(tokens),), I32, struct.pack(f"{order}{len(tokens)}i", *tokens)


def shared_block(width, heads, kv_heads, size, feed_forward=6) -> dict:
    """The shapes of the shared layout, written out apart from the code that checks them."""
    norms = ("nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm", "attn_norm", "ffn_norm")
    return {
        "nextn.eh_proj": (2 * width, width),
        **dict.fromkeys(norms, (width,)),
        "attn_q": (width, heads * size),
        **dict.fromkeys(("attn_k", "attn_v"), (width, kv_heads * size)),
        **dict.fromkeys(("attn_q_norm", "attn_k_norm"), (size,)),
        "attn_output": (heads * size, width),
        **dict.fromkeys(("ffn_gate", "ffn_up"), (width, feed_forward)),
        "ffn_down": (feed_forward, width),
    }


def shared_head(trunk: File, tokens=None, keys=None) -> File:
    """A head file for a `model` of two blocks and four heads, which drafts only any `tokens`."""
    arch = trunk.keys["general.architecture"][1]
    own = {k: v for k, v in trunk.keys.items() if k.startswith((arch, "general.arch", "tokenizer"))}
    own |= {f"{arch}.block_count": ("I", 3), f"{arch}.nextn_predict_layers": ("I", 1)}
    own |= {"general.type": ("s", "mtp-head"), "graft.donor.name": ("s", "outline.gguf")}
    tensors = {
        f"blk.2.{name}.weight": floats(name, shape, trunk.order)
        for name, shape in shared_block(WIDTH, 4, 2, WIDTH // 4).items()
    }
    if tokens is not None:
        tensors["blk.2.nextn.d2t"] = draft_vocabulary(tokens, trunk.order)
    return File(own | (keys or {}), tensors, trunk.order)


def sapling_head(folder: Path, tokens) -> Path:
    """The head of Sapling's donor, with a draft vocabulary but no table for it."""
    plain = open_model(extract(DONOR, folder / "plain.gguf", embed_tokens=False).output)
    spelled = {number: code for code, number in TYPE_IDS.items()}
    keys = {key: (spelled[found.type], found.value) for key, found in plain.metadata.items()}
    tensors = {name: (t.shape, t.type.id, t.read()) for name, t in plain.tensors.items()}
    tensors["blk.4.nextn.d2t"] = draft_vocabulary(tokens)
    return File(keys, tensors).write(folder / "short.gguf")


def rotation_keys(matrices, tables=(), signs=1):
    return {
        "prism.hadamard.version": ("I", 1),
        "prism.hadamard.block_size": ("I", WIDTH),
        "prism.hadamard.weight_names": ("s", list(matrices)),
        "prism.hadamard.sign_widths": ("i", [WIDTH]),
        "prism.hadamard.sign_values": ("i", [signs] * WIDTH),
        "prism.hadamard.inverse_weight_names": ("s", list(tables)),
    }


def codes(report) -> list[str]:
    return [finding.code for finding in report.findings]


def values(path) -> dict:
    """Every key's value, as graft reads it."""
    return {key: found.value for key, found in open_model(path).metadata.items()}


def tensor_bytes(path) -> dict[str, bytes]:
    return {name: tensor.read() for name, tensor in open_model(path).tensors.items()}
