"""How many weights a module of a safetensors pack stands for, under each way of packing them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gguf_graft.format.safetensors import Entry

Config = Mapping[str, Any]
Module = Mapping[str, Entry]
"""A module's tensors, by the last part of their names."""

SIDE_TENSORS = frozenset(
    (
        *("suh", "svh", "su", "sv", "mcg", "mul1", "qzeros", "scales", "biases", "g_idx"),
        *("weight_scale", "weight_scale_2", "weight_scale_inv", "weight_global_scale"),
        *("weight_zero_point", "weight_g_idx", "weight_shape", "input_scale", "input_zero_point"),
        *(
            "input_global_scale",
            "output_scale",
            "k_scale",
            "v_scale",
            "q_scale",
            "kv_scale",
            "signs",
        ),
    )
)
BESIDE_PACKED = ("scale",)  # elsewhere, a tensor of this name is a parameter
# Packings whose logical size is not worked out here. Counting them as stored would be wrong.
_OTHER_PACKINGS = {"q_weight": "EXL2", "absmax": "bitsandbytes", "W_q": "HQQ", "codebooks": "AQLM"}
_WIDTH_KEYS = (
    *("vocab_size", "hidden_size", "intermediate_size", "moe_intermediate_size"),
    "shared_expert_intermediate_size",
)


class Unsound(Exception):
    """A module's tensors do not fit together."""


class Uncounted(Unsound):
    """A module may well be sound, but its logical size cannot be worked out."""


@dataclass(frozen=True)
class Packing:
    """The tensor called `leaf` holds `weights` weights."""

    scheme: str
    leaf: str
    weights: int


def packing(
    name: str, module: Module, config: Config, read: Callable[[Entry], bytes]
) -> Packing | None:
    """None for a module whose tensors are plain."""
    weight = module.get("weight_packed") or module.get("weight")
    leaf = "weight_packed" if "weight_packed" in module else "weight"
    if other := next((_OTHER_PACKINGS[key] for key in module if key in _OTHER_PACKINGS), None):
        raise Uncounted(f"is packed by {other}, which graft cannot count")
    if "trellis" in module:
        return _exl3(module, config)
    if "qweight" in module:
        return _gptq_or_awq(module, config)
    if "blocks" in module and module["blocks"].dtype == "U8":
        return _four_bit("MXFP4", "blocks", module["blocks"], _needed(module, "scales"))
    if weight is None:
        if orphans := {"suh", "svh", "qzeros", "weight_scale", "weight_shape"} & set(module):
            raise Unsound(f"has {min(orphans)} but no weights")
        return None
    if weight.dtype == "U32":
        return _mlx(name, weight, _needed(module, "scales"), config)
    if weight.dtype == "I32" and leaf == "weight_packed":
        return _compressed(weight, module, read)
    if weight.dtype == "U8" and (leaf == "weight_packed" or "weight_scale" in module):
        scale = _needed(module, "weight_scale")
        return _four_bit("NVFP4" if scale.dtype == "F8_E4M3" else "MXFP4", leaf, weight, scale)
    if weight.dtype in ("I8", "U8") and "scale" in module and module["scale"].dtype == "F8_E8M0":
        return _four_bit("FP4", leaf, weight, module["scale"])
    if weight.dtype.startswith("F8"):
        return Packing("FP8", leaf, weight.elements)
    return None


def _needed(module: Module, *leaves: str) -> Entry:
    for leaf in leaves:
        if leaf in module:
            return module[leaf]
    raise Unsound(f"lacks its {leaves[0]}")


def _exl3(module: Module, config: Config) -> Packing:
    shape = module["trellis"].shape
    if len(shape) < 3:
        raise Unsound(f"has a trellis of shape {list(shape)}")
    *experts, inputs, outputs = (*shape[:-3], 16 * shape[-3], 16 * shape[-2])
    for width, leaves in ((inputs, ("suh", "su")), (outputs, ("svh", "sv"))):
        signs = _needed(module, *leaves)
        if signs.shape[-1:] not in ((width,), (width // 16,)):  # the older ones are packed bits
            raise Unsound(f"has {leaves[0]} of shape {list(signs.shape)} for a width of {width}")
    weights = math.prod(experts) * _unpadded(inputs, config) * _unpadded(outputs, config)
    return Packing("EXL3", "trellis", weights)


def _unpadded(width: int, config: Config) -> int:
    """EXL3 rounds widths up to a multiple of 128; config.json has the true ones."""
    true = [value for key in _WIDTH_KEYS if type(value := config.get(key)) is int]
    head = config.get("head_dim")
    for key in ("num_attention_heads", "num_key_value_heads"):
        if type(head) is int and type(config.get(key)) is int:
            true.append(head * config[key])
    return max((value for value in true if value + -value % 128 == width), default=width)


def _gptq_or_awq(module: Module, config: Config) -> Packing:
    weight, scales = module["qweight"], _needed(module, "scales")
    if min(len(weight.shape), len(scales.shape)) < 2 or not weight.elements * scales.elements:
        raise Unsound(f"has qweight {list(weight.shape)} and scales {list(scales.shape)}")
    (*experts, rows, columns), outputs = weight.shape, scales.shape[-1]
    if 8 * columns == outputs:
        return Packing("AWQ", "qweight", 8 * weight.elements)
    if columns != outputs:
        raise Unsound(f"has qweight {list(weight.shape)}, which fits neither GPTQ nor AWQ")
    zeros, order = module.get("qzeros"), module.get("g_idx")
    if order and order.shape:
        inputs = order.shape[-1]
    elif zeros and zeros.shape and zeros.shape[-1]:  # packed along the outputs, at the same bits
        inputs = rows * outputs // zeros.shape[-1]
    else:
        inputs = rows * 32 // _bits("", config)
    if not inputs or 32 * rows % inputs:
        raise Unsound(f"has {rows} packed rows for {inputs} inputs")
    return Packing("GPTQ", "qweight", math.prod(experts) * inputs * outputs)


def _bits(name: str, config: Config) -> int:
    table = config.get("quantization") or config.get("quantization_config")
    own = table.get(name) if isinstance(table, dict) else None
    for scope in (own, table):
        if isinstance(scope, dict) and scope.get("bits") in range(1, 17):
            return int(scope["bits"])
    raise Uncounted("needs the bits that config.json gives under `quantization`")


def _mlx(name: str, weight: Entry, scales: Entry, config: Config) -> Packing:
    weights, spare = divmod(32 * weight.elements, bits := _bits(name, config))
    if spare or not scales.elements or weights % scales.elements:
        raise Unsound(f"does not hold whole groups of {bits}-bit weights")
    return Packing("MLX", "weight", weights)


def _compressed(weight: Entry, module: Module, read: Callable[[Entry], bytes]) -> Packing:
    _needed(module, "weight_scale")
    shape = _needed(module, "weight_shape")
    if shape.dtype not in ("I32", "I64") or not 0 < shape.elements <= 8:
        raise Unsound("has a weight_shape that is not a shape")
    data, step = read(shape), shape.size // shape.elements
    sizes = [int.from_bytes(data[at : at + step], "little") for at in range(0, len(data), step)]
    if not weight.elements <= math.prod(sizes) <= 32 * weight.elements:
        raise Unsound(f"claims the shape {sizes}, which {weight.size:,} bytes do not hold")
    return Packing("compressed-tensors", "weight_packed", math.prod(sizes))


def _four_bit(scheme: str, leaf: str, weight: Entry, scales: Entry) -> Packing:
    group = 16 if scheme == "NVFP4" else 32
    if scales.elements * group < 2 * weight.elements:  # there may be more: some pad their scales
        raise Unsound(f"has too few scales for {scheme}")
    return Packing(scheme, leaf, 2 * weight.elements)
