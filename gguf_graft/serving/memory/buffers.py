"""Every buffer that llama-server allocates for one set of settings."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from gguf_graft.errors import InputError
from gguf_graft.format.architectures import ARCHITECTURES
from gguf_graft.format.header import padded
from gguf_graft.format.types import BY_NAME
from gguf_graft.serving.memory.geometry import OUTPUT, TABLE, Block, Geometry
from gguf_graft.serving.memory.graphs import Pass, head_buffers, trunk_buffers
from gguf_graft.serving.settings import ServeSettings
from gguf_graft.storage import Model, Tensor, open_model

CELL_STEP = 256

_BATCH, _MICRO_BATCH, _HEAD_MICRO_BATCH = 2048, 512, 128
_ALIGNMENT = 128
_CUDA_ROW = 512  # CUDA pads a quantised matrix so that kernels may read whole rows of this length


@dataclass(frozen=True)
class Part:
    """Bytes on the card, and in host memory."""

    name: str
    card: int
    host: int


@dataclass(frozen=True)
class Rules:
    on_card: bool = True
    direct_attention: bool = True
    """graft's fork, on Ampere and later."""
    patched: bool = True
    """graft's fork, which gives a model's own head a small micro-batch."""


class Footprint:
    """A model's headers, read once, to be sized under many settings."""

    def __init__(self, settings: ServeSettings, opened: Mapping[str, Model] | None = None) -> None:
        self._opened = dict(opened or {})
        self.target = Geometry(
            next(iter(self._opened.values()), None) or open_model(settings.model)
        )

    def _open(self, location: str) -> Model:
        if location not in self._opened:
            self._opened[location] = open_model(location)
        return self._opened[location]

    @property
    def is_known(self) -> bool:
        """Whether the rules were written for this architecture, and do not just stand in."""
        unusual = ("expert_count", "attention.sliding_window")
        is_plain = not any(map(self.target.number, unusual))
        rules = ARCHITECTURES.get(self.target.model.architecture or "")
        return is_plain and bool(rules and rules.sketched)

    @property
    def state_size(self) -> int:
        return _state(self.target, self.target.trunk)

    def doubts(self, settings: ServeSettings) -> list[str]:
        """Why the sizes are an estimate, if they are."""
        found = []
        architecture = self.target.model.architecture
        if not self.is_known:
            found.append(f"the graph of {architecture} is approximated by a plain decoder's")
        if self.target.number("attention.sliding_window"):
            found.append("sliding-window blocks are counted with a whole cache, which is too much")
        if settings.serving.draft and settings.drafter and settings.drafter.kind != "sidecar":
            found.append("the drafter's graph is approximated by a plain decoder's")
        if settings.mmproj:
            found.append("the projector's compute buffer depends on the image")
        return found

    def first_on_card(self, settings: ServeSettings) -> int:
        """The first offloaded layer, counting the trunk's blocks, the head's and the output."""
        layers = settings.gpu_layers
        return 0 if layers is None else max(self.target.number("block_count") + 1 - layers, 0)

    def parts(self, settings: ServeSettings, rules: Rules) -> list[Part]:
        target, draft, slots = self.target, settings.serving.draft, settings.slots
        first = self.first_on_card(settings) if rules.on_card else 0
        kept, offloaded = target.trunk[:first], target.trunk[first:]

        def placed(name: str, size: int, host: int = 0, layer: int = first) -> Part:
            is_there = rules.on_card and layer >= first
            return Part(name, size, host) if is_there else Part(name, 0, size + host)

        def by_block(name: str, size: Callable[[Sequence[Block]], int]) -> Part:
            return placed(name, size(offloaded), size(kept))

        kind = (settings.drafter.kind if settings.drafter else "head") if draft else None
        batch = min(settings.serving.ctx, settings.own.count("--batch-size") or _BATCH)
        run = Pass(
            cells=padded(padded(settings.serving.ctx, CELL_STEP) // settings.streams, CELL_STEP),
            tokens=min(batch, settings.own.count("--ubatch-size") or _MICRO_BATCH),
            outputs=slots * (1 + max(draft, settings.lookup)),
            cache_types=settings.cache_types,
            snapshots=0 if kind in (None, "model") else draft,
            on_card=rules.on_card,
            direct_attention=rules.direct_attention,
            keeps_all_rows=settings.invariant or kind in ("head", "sidecar"),
            streams=settings.streams,
            slots=slots,
        )
        running, tables = _weights(target, rules, with_head=False)
        left = _stored(_tensors(kept), rules)
        card, host = trunk_buffers(target, run)
        if first:  # the CPU computes too, and lends the card each matrix in turn for a prompt
            card += max((tensor.size for tensor in _tensors(kept)), default=0)
            host = trunk_buffers(target, replace(run, on_card=False))[1]
        parts = [
            placed("weights", running - left, tables + left, target.number("block_count")),
            by_block("cache", lambda blocks: _cache(target, blocks, run)),
            by_block("recurrent state", lambda blocks: slots * _state(target, blocks)),
            by_block(
                "state snapshots", lambda blocks: slots * run.snapshots * _state(target, blocks)
            ),
            Part("compute", card, host),
            Part("logits", 0, 4 * target.vocabulary * slots * (2 if kind else 1)),
        ]
        if kind:
            drafter = (
                Geometry(self._open(settings.drafter.location)) if settings.drafter else target
            )
            run = replace(run, cache_types=settings.draft_cache_types, outputs=slots, snapshots=0)
            if kind == "head" and rules.patched:
                run = replace(run, tokens=min(run.tokens, _HEAD_MICRO_BATCH))
            is_head, depth = kind in ("head", "sidecar"), len(target.trunk)
            if is_head:  # the model's own is loaded even beside a sidecar
                parts.append(
                    placed("head weights", _stored(_tensors(target.head), rules), 0, depth)
                )
            if drafter is not target:
                parts.append(
                    placed("drafter weights", *_weights(drafter, rules, with_head=is_head))
                )
            cache = _cache(drafter, drafter.head if is_head else drafter.trunk, run)
            cache += 0 if is_head else slots * _state(drafter, drafter.trunk)
            taps = 1 if is_head else len(drafter.model.metadata.integers(_taps_key(drafter)))
            hidden = 4 * target.width * (batch + slots) * taps
            parts += [
                placed("draft cache", cache, 0, depth if kind == "head" else first),
                Part("draft compute", *(head_buffers if is_head else trunk_buffers)(drafter, run)),
                # Where there is no card, the rows go to a buffer that is made on first use.
                placed("hidden states", hidden if rules.on_card else 0),
            ]
        if settings.mmproj:
            projector = self._open(settings.mmproj)
            size = _stored(projector.tensors.values(), rules) + _projector_compute(projector)
            stays = settings.own.has("--no-mmproj-offload")
            parts.append(Part("projector", 0, size) if stays else placed("projector", size))
        return [part for part in parts if part.card or part.host]


def reported_buffers(log: str, device: str = r"CUDA\d+") -> list[tuple[str, float]]:
    """The kinds and MiB of one device's buffers, from the log of a server run with `-lv 4`.

    A context announces its compute buffer again at each new plan, without saying who it is. That
    replaces the earlier announcement which is nearest in size.
    """
    found: list[tuple[str, str, float]] = []
    pattern = rf"(\w+): +({device}) +(\S.*?) buffer size = +([\d.]+) MiB"
    for part in log.split("constructing llama_context"):
        planned = set()
        for function, name, kind, size in re.findall(pattern, part):
            if function == "sched_reserve" and name in planned:
                earlier = (row for row in found if row[:2] == (name, kind))
                found.remove(min(earlier, key=lambda row: abs(row[2] - float(size))))
            planned |= {name} if function == "sched_reserve" else set()
            found.append((name, kind, float(size)))
    return [(kind, size) for _, kind, size in found]


def _taps_key(drafter: Geometry) -> str:
    return drafter.model.key("target_layers")


def _tensors(blocks: Iterable[Block]) -> Iterator[Tensor]:
    return (tensor for block in blocks for tensor in block.tensors.values())


def _stored(tensors: Iterable[Tensor], rules: Rules) -> int:
    total = 0
    for tensor in tensors:
        is_padded = rules.on_card and tensor.type.block_size > 1
        extra = tensor.type.size_of(-tensor.shape[0] % _CUDA_ROW) if is_padded else 0
        total += padded(tensor.size + extra, _ALIGNMENT)
    return total


def _weights(geometry: Geometry, rules: Rules, *, with_head: bool) -> tuple[int, int]:
    """Bytes where the model runs, and those of its embedding tables, which stay on the host."""
    tensors = geometry.model.tensors
    skipped = set() if with_head else {tensor.name for tensor in _tensors(geometry.head)}
    tables = [tensors[name] for name in (TABLE, "per_layer_token_embd.weight") if name in tensors]
    skipped |= {table.name for table in tables}
    if rules.on_card and OUTPUT not in tensors:  # the table doubles as the output matrix
        skipped.discard(TABLE)
    running = _stored((tensors[name] for name in tensors if name not in skipped), rules)
    return running, sum(table.size for table in tables)


def _cache(geometry: Geometry, blocks: Iterable[Block], run: Pass) -> int:
    total = 0
    sizes = geometry.key_size, geometry.value_size * geometry.caches_values
    attending = [block for block in blocks if block.kv_heads]
    for name, size, is_keys in zip(run.cache_types, sizes, (True, False), strict=True):
        kind = BY_NAME.get(name.upper())
        if kind is None:
            raise InputError(f"{name!r} is not a cache type", "See `llama-server --help`.")
        total += sum(
            kind.size_of(run.streams * run.cells * size * block.kv_heads) for block in attending
        )
        if kind.block_size > 1 and size and size % 64 == 0:  # each block's own rotation matrix
            total += len(attending) * 4 * (size & -size if is_keys else 64) ** 2
    return total


def _state(geometry: Geometry, blocks: Iterable[Block]) -> int:
    recurrent = sum(block.is_recurrent for block in blocks)
    return 4 * recurrent * (geometry.state + geometry.conv_state)


def _projector_compute(projector: Model) -> int:
    """Two residual streams, three projections and the feed-forward, for the largest image."""

    def number(name: str) -> int:
        return projector.metadata.integer(f"clip.vision.{name}") or 0

    patches = (number("image_size") // (number("patch_size") or 1)) ** 2
    if "qwen" in (projector.metadata.string("clip.projector_type") or ""):
        patches = 4 * 46 * 46  # any size goes; the server reserves for 46 tokens a side
    return 4 * patches * (5 * number("embedding_length") + number("feed_forward_length"))
