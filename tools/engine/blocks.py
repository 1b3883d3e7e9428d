"""qwen35 models of random blocks in the ordinary quantised types, written without quantising."""

import math
import zlib
from pathlib import Path

import gguf
import numpy as np

from gguf_graft.format.types import BY_NAME, F32, TensorType
from tools.sapling.export import Bytes, add_model_keys, add_tokenizer, encode
from tools.sapling.shapes import Shape

# Where a block keeps its f16 scales, and their ratio. A min's scale cancels the mean of the codes.
SCALES: dict[str, dict[int, float]] = {
    "Q4_0": {0: 1},
    "Q8_0": {0: 1},
    "Q2_K": {80: 1, 82: 1.5},
    "Q3_K": {108: 1},
    "Q4_K": {0: 1, 2: 7.5},
    "Q5_K": {0: 1, 2: 15.5},
    "Q6_K": {208: 1},
    "IQ4_XS": {0: 1},
}
DEVIATION = 0.01
POOL_BLOCKS = 16_381  # a prime, so that no two rows of a matrix repeat each other in step


def random_blocks(kind: str) -> Bytes:
    """One block a row. Any bytes are valid codes, so only the scales need care."""
    rng = np.random.default_rng(0)
    stored = BY_NAME[kind]
    blocks = rng.integers(0, 256, (POOL_BLOCKS, stored.block_bytes), np.uint8)
    signs = rng.choice([-1.0, 1.0], (POOL_BLOCKS, 1))

    def set_scales(scale: float) -> None:
        for at, ratio in SCALES[kind].items():
            blocks[:, at : at + 2] = (signs * scale * ratio).astype("<f2").view(np.uint8)

    set_scales(1)
    set_scales(
        DEVIATION / gguf.dequantize(blocks[:1024], gguf.GGMLQuantizationType(stored.id)).std()
    )
    return blocks


def write_blocks(path: Path, kind: str, shape: Shape) -> None:
    """Write a model without a head, all of whose matrices are `kind`."""
    pool = random_blocks(kind)

    def data(name: str, dims: tuple[int, ...], stored: TensorType) -> Bytes:
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        if stored is F32:
            centre = 1.0 if "norm" in name else -1.0 if len(dims) == 1 else 0.0
            return encode(rng.normal(centre, 0.2, dims), F32)
        rolled = np.roll(pool, rng.integers(POOL_BLOCKS), axis=0)
        return np.resize(rolled, stored.size_of(math.prod(dims)))

    table = [
        (name, dims, F32 if len(dims) == 1 or "conv1d" in name else BY_NAME[kind])
        for name, dims in shape.tensors(head=False).items()
    ]
    writer = gguf.GGUFWriter(path, "qwen35")
    add_model_keys(writer, shape, head=False)
    add_tokenizer(writer, shape.vocab)
    for name, dims, stored in table:
        size, type_id = stored.size_of(math.prod(dims)), gguf.GGMLQuantizationType(stored.id)
        writer.add_tensor_info(name, dims, np.dtype("f4"), size, type_id)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for row in table:
        writer.write_tensor_data(data(*row))
    writer.close()
