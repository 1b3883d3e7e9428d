"""The head of a safetensors checkpoint, seen as a head file whose matrices lie where they are."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from gguf_graft.errors import InputError
from gguf_graft.findings import Finding
from gguf_graft.format import schemes, values
from gguf_graft.format.fields import Field, Metadata, Value, ValueType
from gguf_graft.format.header import DAMAGED, alignment_of
from gguf_graft.format.heads import MARKER
from gguf_graft.format.types import BF16, BY_NAME, F32, FILE_TYPE_KEY, FILE_TYPES, TensorType
from gguf_graft.storage import Model, Tensor
from gguf_graft.storage.checkpoint import CONFIG, Checkpoint, Stored, read_json
from gguf_graft.storage.folders import Folder
from gguf_graft.storage.layout import Layout
from gguf_graft.storage.model import read_shard
from gguf_graft.storage.plan import Plan, PlannedSource, Span
from gguf_graft.storage.source import Source, TransferError
from gguf_graft.surgery import provenance, vocabulary
from gguf_graft.surgery.norm_shift import shifted_once
from gguf_graft.surgery.qwen_checkpoint import TABLES, Config, Module, head_prefix, table_name

_FILE_TYPES = {"F32": FILE_TYPES["F32"], "F16": FILE_TYPES["F16"], BF16.name: 32}
_UNLISTED = "mtp.safetensors"  # where some packs keep a head that their index leaves out
_ROTATIONS = "hadamard_packing.json"
_TOKENIZER = "tokenizer.json"
_TOKENIZER_SHARE = 0.1  # of the head's size: the most that is worth a download
_ORIGINAL = "Take the head from the model's unquantised checkpoint, or from a GGUF that has one."


class ConvertedHead(Model):
    """Its one shard is the head file; its tensors go to the checkpoint without that detour."""

    def __init__(self, metadata: Metadata, tensors: Sequence[Tensor], label: str) -> None:
        layout = Layout(3, "<", alignment_of(metadata, label))
        for tensor in tensors:
            layout.add(tensor)
        source = PlannedSource(layout.plan(metadata), tensors[-1].source)
        source.label = label
        super().__init__([read_shard(source)])
        self.tensors = {tensor.name: tensor for tensor in tensors}
        self.converted = True
        self.files: list[Source] = []

    @property
    def sources(self) -> list[Source]:
        return self.files


def stacked(name: str, shape: Sequence[int], kind: TensorType, spans: Sequence[Span]) -> Tensor:
    """`shape` has rows first, as in the checkpoint."""
    span = spans[0]
    if len(spans) > 1:
        like = max((part.source for part in spans), key=lambda source: source.remote)
        joined = PlannedSource(Plan(spans), like)
        span = Span(joined, 0, joined.size)
    return Tensor(name, tuple(shape[::-1]), kind, span.source, span.start, span.size, span.size)


def held(tensor: Tensor, weights: NDArray[Any]) -> Tensor:
    source = PlannedSource(Plan([weights.astype("<f4").tobytes()]), tensor.source)
    source.remote = False
    return replace(tensor, type=F32, source=source, start=0, size=source.size, extent=source.size)


def weights_of(tensor: Tensor) -> NDArray[Any]:
    decode = values.decoder(tensor.type, "<")
    assert decode is not None
    return decode(tensor.read())


class _Reader:
    """Takes tensors from a checkpoint, if they are plain and of the shapes that are expected."""

    def __init__(self, checkpoint: Checkpoint, config: Config) -> None:
        self.checkpoint, self.config, self.label = checkpoint, config, config.label
        self.taken: dict[str, Stored] = {}
        records = read_json(checkpoint.folder, _ROTATIONS).get("tensors")
        listed = records if isinstance(records, list) else []
        self._rotated = {str(row.get("name")) for row in listed if isinstance(row, dict)}

    def require_plain(self, names: Sequence[str]) -> None:
        modules: dict[str, dict[str, Stored]] = {}
        for name in names:
            if name in self._rotated:
                raise InputError(f"{self.label}: {name} is stored rotated", _ORIGINAL)
            module, _, leaf = name.rpartition(".")
            modules.setdefault(module, {})[leaf] = self.checkpoint.tensor(name)
        for module, leaves in modules.items():
            entries = {leaf: stored.entry for leaf, stored in leaves.items()}
            odd = [entry for entry in entries.values() if entry.dtype not in _FILE_TYPES]
            if not odd:
                continue
            scheme = odd[0].dtype
            with suppress(schemes.Unsound):
                packing = schemes.packing(
                    module,
                    entries,
                    self.config.values,
                    lambda entry: b"".join(self.checkpoint.tensor(entry.name).span.stream()),
                )
                scheme = packing.scheme if packing else scheme
            message = f"{self.label}: {odd[0].name} is stored as {scheme}, not as BF16, F16 or F32"
            raise InputError(message, _ORIGINAL)

    def take(self, name: str, shape: tuple[int, ...]) -> Stored:
        if name not in self.checkpoint.homes:
            hint = "Give the folder that has all the shards and their index."
            raise InputError(f"{self.label}: the head lacks {name}", hint)
        stored = self.taken[name] = self.checkpoint.tensor(name)
        if stored.entry.shape != shape:
            raise InputError(
                f"{self.label}: {name} is {list(stored.entry.shape)}, "
                f"and {CONFIG} calls for {list(shape)}",
                f"Use the {CONFIG} that was published with the weights.",
            )
        return stored

    def _experts(self, path: str, shape: tuple[int, ...]) -> tuple[list[Stored], list[Span]]:
        """Routed experts are stored stacked, with gate and up in one stack, or one by one."""
        experts, _, part = path.rpartition(".")
        count, rows, columns = shape

        def present(*paths: str) -> str | None:
            names = (path + suffix for path in paths for suffix in ("", ".weight"))
            return next((name for name in names if name in self.checkpoint.homes), None)

        if name := present(path, path.replace(".experts.", ".switch_mlp.")):
            found = [self.take(name, shape)]
        elif part != "down_proj" and (name := present(f"{experts}.gate_up_proj")):
            both = self.take(name, (count, 2 * rows, columns))
            size = both.span.size // (2 * count)
            halves = range(part == "up_proj", 2 * count, 2)
            return [both], [
                Span(both.span.source, both.span.start + half * size, size) for half in halves
            ]
        else:
            found = [self.take(f"{experts}.{n}.{part}.weight", shape[1:]) for n in range(count)]
        return found, [stored.span for stored in found]

    def tensor(self, name: str, prefix: str, module: Module) -> Tensor:
        if len(module.shape) == 3:
            found, spans = self._experts(prefix + module.path, module.shape)
        else:
            found = [self.take(f"{prefix}{module.path}.weight", module.shape)]
            spans = [found[0].span]
        kind, *others = {stored.entry.dtype for stored in found}
        if others:
            raise InputError(f"{self.label}: the experts of {name} differ in type", DAMAGED)
        return stacked(name, module.shape, BY_NAME[kind], spans)

    def table(self, table: str) -> Tensor | None:
        """None for an output matrix that is the embedding table."""
        if table != "token_embd.weight" and self.config.values.get("tie_word_embeddings") is True:
            return None
        name = table_name(self.checkpoint.homes, table)
        if name is None:
            raise InputError(f"{self.label} has no plain {TABLES[table]}")
        module = name.removesuffix("weight")
        self.require_plain([other for other in self.checkpoint.homes if other.startswith(module)])
        shape = (self.config.count("vocab_size"), self.config.count("hidden_size"))
        return self.tensor(table, "", Module(name.removesuffix(".weight"), shape))


def _head(reader: _Reader, prefix: str) -> tuple[list[Tensor], list[Finding]]:
    """llama.cpp takes norms and routers as F32 only. They are small, so they are read at once."""
    names = [name for name in reader.checkpoint.homes if name.startswith(prefix)]
    reader.require_plain(names)
    block, modules = reader.config.count("num_hidden_layers"), reader.config.modules()
    stored = {
        name: reader.tensor(f"blk.{block}.{name}.weight", prefix, module)
        for name, module in modules.items()
    }
    if unknown := [name for name in names if name not in reader.taken]:
        message = f"{unknown[0]} has no place in llama.cpp's {reader.config.architecture} head"
        raise InputError(f"{reader.label}: {message}", _ORIGINAL)
    from_mlx = "quantization" in reader.config.values or any(
        found.writer == "mlx" for found in reader.taken.values()
    )
    norms = {name: weights_of(tensor) for name, tensor in stored.items() if name.endswith("norm")}
    shifted, findings = shifted_once(norms, from_mlx, reader.label)
    routers = {name: weights_of(tensor) for name, tensor in stored.items() if "gate_inp" in name}
    small = {name: held(stored[name], weights) for name, weights in {**shifted, **routers}.items()}
    return [*small.values(), *(stored[name] for name in stored if name not in small)], findings


def _tokens(folder: Folder, size: int, budget: float) -> list[str]:
    """As the converter lists them. Empty if the tokenizer is absent, unreadable or too dear."""
    try:
        source = folder.find(_TOKENIZER)
        if source is None or source.size > budget:
            return []
        tokenizer = read_json(folder, _TOKENIZER)
        extra = read_json(folder, "tokenizer_config.json").get("added_tokens_decoder", {})
        known = {number: token for token, number in tokenizer["model"]["vocab"].items()}
        known |= {added["id"]: added["content"] for added in tokenizer.get("added_tokens", [])}
        known |= {int(number): added["content"] for number, added in extra.items()}
    except TransferError:
        raise
    except (InputError, LookupError, TypeError, AttributeError, ValueError):
        return []
    return [known.get(number, f"[PAD{number}]") for number in range(size)]


def _name(folder: Folder) -> str:
    """That of the repository or the folder, also for a snapshot in the Hub's cache."""
    place = folder.place
    path = place.resolve().as_posix() if isinstance(place, Path) else folder.label
    if cached := re.search(r"/models--[^/]+?--([^/]+)/snapshots/[^/]+$", path):
        return cached[1]
    return re.sub(r"^(hf://[^@]*)@[^/]*", r"\1", path).rpartition("/")[2]


def _metadata(reader: _Reader, head: Sequence[Tensor], checkpoint_size: int) -> Metadata:
    folder, size = reader.checkpoint.folder, reader.config.count("vocab_size")
    kind = next(tensor.type for tensor in head if tensor.name.endswith(MARKER))
    rows: list[tuple[str, ValueType, Value]] = [
        ("general.name", ValueType.STRING, _name(folder)),
        (FILE_TYPE_KEY, ValueType.UINT32, _FILE_TYPES[kind.name]),
        (provenance.DONOR_NAME, ValueType.STRING, _name(folder)),
        (provenance.DONOR_SIZE, ValueType.UINT64, checkpoint_size),
        (provenance.VOCABULARY_SIZE, ValueType.UINT64, size),
    ]
    budget = _TOKENIZER_SHARE * sum(tensor.size for tensor in head)
    if tokens := _tokens(folder, size, math.inf if isinstance(folder.place, Path) else budget):
        rows.append((vocabulary.TOKENS, ValueType.STRING, tokens))
    return Metadata([*reader.config.keys(), *(Field.of(*row) for row in rows)])


def _tables(reader: _Reader) -> tuple[list[Tensor], Mapping[str, str]]:
    """A head needs neither table, so one that cannot be read is a fault only when asked for."""
    tensors: list[Tensor] = []
    unreadable = {}
    for table in TABLES:
        try:
            tensors += filter(None, [reader.table(table)])
        except TransferError:
            raise
        except InputError as error:
            unreadable[table] = error.message
    return tensors, unreadable


def open_checkpoint_head(folder: Folder, name: str | None, config_file: Source) -> Model:
    """`name` is the shard or index that the user gave, if any."""
    label = folder.label
    if config_file.permalink:  # a branch may move between one file and the next
        folder = Folder.split(config_file.permalink)[0]
    config = Config(read_json(folder, CONFIG), label)
    checkpoint = Checkpoint(folder, name)
    if name is None and head_prefix(checkpoint.homes) is None:
        checkpoint.include([*folder.names("*mtp*.safetensors"), _UNLISTED])
    if not checkpoint.homes:
        hint = "Give a folder or repository with the model's weights, or name a .gguf file."
        raise InputError(f"there are no safetensors in {label}", hint)
    if (prefix := head_prefix(checkpoint.homes)) is None:
        raise InputError(
            f"{label} has no MTP head (no mtp.* tensors{f' with {name}' if name else ''})",
            "Finetunes and conversions often drop it: take it from the base model's checkpoint.",
        )
    reader = _Reader(checkpoint, config)
    head, findings = _head(reader, prefix)
    metadata = _metadata(reader, head, checkpoint.size)
    tables, unreadable = _tables(reader)
    model = ConvertedHead(metadata, [*head, *tables], label)
    model.files, model.findings, model.unreadable = checkpoint.sources, findings, unreadable
    return model
