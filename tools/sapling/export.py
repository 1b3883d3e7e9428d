"""Write qwen35 GGUF files: trained Sapling weights, or random weights in a Bonsai's shape.

    python -m tools.sapling.export sapling WEIGHTS_DIR OUT_DIR
    python -m tools.sapling.export 27b TYPE OUT.gguf [--bonsai 2|2.5] [--head]
                                       [--blocks N] [--vocab N] [--seed N]

Random weights give true timings and memory, and meaningless text and draft acceptance. For one
seed, PTQ1_0, PQ2_0 and Q2_0 hold the same weights; F32, F16 and Q8_0 are ordinary unrotated models.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import math
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from gguf_graft.format import ternary
from gguf_graft.format.types import BY_NAME, F32, FILE_TYPES, TERNARY, TensorType
from tools.sapling.shapes import BONSAI_2, BONSAIS, GROUP, SAPLING, Shape

ROTATED = ("PTQ1_0", "PQ2_0", "Q2_0")
PLAIN = ("F32", "F16", "Q8_0")
TOKENIZER = Path(__file__).with_name("tokenizer.json")
TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
Q6_K, Q8_0 = BY_NAME["Q6_K"], BY_NAME["Q8_0"]
POOL_GROUPS = 131_071  # a prime, so that no two rows of a matrix repeat each other in step

Bytes = NDArray[np.uint8]
TensorData = Callable[[str, tuple[int, ...], TensorType], Bytes]


def add_model_keys(writer: gguf.GGUFWriter, shape: Shape, head: bool) -> None:
    writer.add_block_count(shape.blocks + head)
    writer.add_context_length(shape.context)
    writer.add_embedding_length(shape.embd)
    writer.add_feed_forward_length(shape.ffn)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_rope_freq_base(shape.rope_base)
    writer.add_layer_norm_rms_eps(shape.eps)
    writer.add_key_length(shape.head_dim)
    writer.add_value_length(shape.head_dim)
    if head:
        writer.add_nextn_predict_layers(1)
    writer.add_ssm_conv_kernel(4)
    writer.add_ssm_state_size(shape.state)
    writer.add_ssm_group_count(shape.k_heads)
    writer.add_ssm_time_step_rank(shape.v_heads)
    writer.add_ssm_inner_size(shape.inner)
    writer.add_uint32("qwen35.full_attention_interval", 4)
    writer.add_rope_dimension_count(shape.rope_dims)


def add_hadamard_keys(writer: gguf.GGUFWriter, shape: Shape) -> None:
    folded = {n: dims for n, dims in shape.tensors(head=False).items() if shape.is_ternary(n)}
    widths = sorted({dims[1] for dims in folded.values()})
    matrices = [name for name in folded if name != "token_embd.weight"]
    writer.add_uint32("prism.hadamard.version", 1)
    writer.add_uint32("prism.hadamard.block_size", shape.hadamard_block)
    writer.add_string("prism.hadamard.transform", "normalized-sylvester-walsh-hadamard")
    writer.add_string("prism.hadamard.axis", "input-last-dimension")
    writer.add_string("prism.hadamard.sign_mode", "explicit")
    writer.add_array("prism.hadamard.weight_names", matrices)
    writer.add_array("prism.hadamard.sign_widths", widths)
    writer.add_array("prism.hadamard.sign_values", [int(v) for n in widths for v in shape.signs(n)])
    writer.add_array("prism.hadamard.inverse_weight_names", ["token_embd.weight"])
    writer.add_bool("prism.hadamard.gdn_v_grouped", True)


def add_tokenizer(writer: gguf.GGUFWriter, size: int) -> None:
    """Sapling's tokenizer, cut or padded to `size` tokens."""
    bpe = json.loads(TOKENIZER.read_text(encoding="utf-8"))["model"]
    tokens = sorted(bpe["vocab"], key=bpe["vocab"].get)[:size]
    merges = [" ".join(pair) for pair in bpe["merges"] if bpe["vocab"]["".join(pair)] < size]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen35")
    writer.add_token_list(tokens + [f"<{i}>" for i in range(len(tokens), size)])
    writer.add_token_types([3] * 3 + [1] * (size - 3))
    writer.add_token_merges(merges)
    writer.add_eos_token_id(2)
    writer.add_bos_token_id(0)
    writer.add_add_bos_token(False)
    writer.add_chat_template(TEMPLATE)


def stored_type(name: str, dims: tuple[int, ...], shape: Shape, kind: str) -> TensorType:
    if len(dims) == 1 or "conv1d" in name:
        return F32
    if kind in PLAIN:
        return BY_NAME[kind]
    if name.startswith(f"blk.{shape.blocks}."):
        if shape.head_type:
            return BY_NAME[shape.head_type]
        return Q8_0 if any(part in name for part in ("eh_proj", "attn_k", "attn_v")) else Q6_K
    return BY_NAME[kind if shape.is_ternary(name) else shape.gate_type]


def write(path: Path, title: str, shape: Shape, kind: str, head: bool, data: TensorData) -> None:
    """Write a model whose matrices are `kind`; `data(name, dims, type)` gives a tensor's bytes."""
    writer = gguf.GGUFWriter(path, "qwen35")
    writer.add_type("model")
    writer.add_name(title)
    add_model_keys(writer, shape, head)
    if kind in ROTATED:
        add_hadamard_keys(writer, shape)
    add_tokenizer(writer, shape.vocab)
    writer.add_quantization_version(2)
    writer.add_file_type(FILE_TYPES[kind])
    table = [
        (n, dims, stored_type(n, dims, shape, kind)) for n, dims in shape.tensors(head).items()
    ]
    for name, dims, stored in table:
        # Told of floats, the writer takes the shape and size as given, and never looks up the id.
        size = stored.size_of(math.prod(dims))
        writer.add_tensor_info(name, dims, np.dtype("f4"), size, stored.id)  # type: ignore[arg-type]
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for row in table:
        writer.write_tensor_data(data(*row))
    writer.close()


def encode(values: NDArray[np.floating], stored: TensorType) -> Bytes:
    floats = values.astype(np.float32)
    if stored in TERNARY:
        return np.frombuffer(ternary.encode(floats, stored), np.uint8)
    return gguf.quantize(floats, gguf.GGMLQuantizationType(stored.id)).view(np.uint8)


def write_sapling(weights: Path, folder: Path) -> None:
    """Write the F16 donor and the three trunks from what `train` saved."""

    def reader(role: str) -> TensorData:
        held = np.load(weights / f"{role}.npz")
        return lambda name, _, stored: encode(held[name.removesuffix(".bias")], stored)

    for role, kind in [("donor", "F16"), *(("trunk", kind) for kind in ROTATED)]:
        path = folder / f"sapling-{role}-{kind}.gguf"
        write(path, f"Sapling {role}", SAPLING, kind, role == "donor", reader(role))


def write_random(
    path: Path, kind: str, shape: Shape = BONSAI_2, *, head: bool = False, seed: int = 0
) -> None:
    """Write random weights, which depend on the seed and the tensor's name but not on `kind`."""

    @cache
    def pool(stored: TensorType) -> Bytes:
        """Encoded groups for tensors to repeat; drawing 27 billion weights would take minutes."""
        rng = np.random.default_rng(seed)
        if stored is Q6_K:  # gguf cannot quantise K types: random codes under a small scale
            blocks = rng.integers(0, 256, (POOL_GROUPS, Q6_K.block_bytes), np.uint8)
            blocks[:, -2:] = np.array([1e-5], "<f2").view(np.uint8)
            return blocks
        trits = rng.integers(-1, 2, (POOL_GROUPS, GROUP), np.int8)
        scales = rng.uniform(0.008, 0.016, (POOL_GROUPS, 1)).astype(np.float16)
        return encode(trits * scales.astype(np.float32), stored).reshape(POOL_GROUPS, -1)

    def data(name: str, dims: tuple[int, ...], stored: TensorType) -> Bytes:
        rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
        if len(dims) == 1 or "conv1d" in name:
            centre = 1.0 if "norm" in name else -1.0 if len(dims) == 1 else 0.0
            return encode(rng.normal(centre, 0.2, dims), stored)
        rolled = np.roll(pool(stored), rng.integers(POOL_GROUPS), axis=0)
        return np.resize(rolled, stored.size_of(math.prod(dims)))

    write(path, "Random 27B", shape, kind, head, data)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    sapling = commands.add_parser("sapling", help="write the weights that train saved")
    sapling.add_argument("weights", type=Path)
    sapling.add_argument("folder", type=Path)
    random = commands.add_parser("27b", help="write random weights in a Bonsai's shape")
    random.add_argument("type", choices=ROTATED + PLAIN)
    random.add_argument("out", type=Path)
    random.add_argument("--bonsai", choices=BONSAIS, default="2", help="the release to imitate")
    random.add_argument("--head", action="store_true", help="add an MTP head")
    random.add_argument("--blocks", type=int, default=BONSAI_2.blocks, help="at least 4")
    random.add_argument("--vocab", type=int, default=BONSAI_2.vocab, help="tokens, at least 260")
    random.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.command == "sapling":
        write_sapling(args.weights, args.folder)
        return
    # Every fourth block is attention, and llama.cpp aborts on a model that has none.
    if args.blocks < 4 or args.vocab < 260 or args.seed < 0:
        parser.error("--blocks must be at least 4, --vocab at least 260 and --seed at least 0")
    shape = dataclasses.replace(BONSAIS[args.bonsai], blocks=args.blocks, vocab=args.vocab)
    write_random(args.out, args.type, shape, head=args.head, seed=args.seed)


if __name__ == "__main__":
    main()
