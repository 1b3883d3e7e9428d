"""Every buffer that llama-server allocates for one set of settings."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from gguf_graft.engine.builds import Build
from gguf_graft.errors import InputError
from gguf_graft.format.architectures import known_of
from gguf_graft.format.header import padded
from gguf_graft.format.types import BY_NAME
from gguf_graft.serving.memory.asking import SOURCE_FILE, Answer, Sizes, ask_engine
from gguf_graft.serving.memory.geometry import OUTPUT, TABLE, Block, Geometry
from gguf_graft.serving.memory.graphs import Pass, attention_scratch, head_buffers, trunk_buffers
from gguf_graft.serving.settings import MAX_INVARIANT_DRAFT, ServeSettings
from gguf_graft.storage import Model, Tensor, open_model

CELL_STEP = 256
ANY_CARD = r"CUDA\d+|Vulkan\d+"

_BATCH, _MICRO_BATCH, _HEAD_MICRO_BATCH = 2048, 512, 128
_ALIGNMENT = 128
_SHORT_VOCABULARY = 32768
_STATES = ("recurrent state", "state snapshots", "state record")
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
    replays: bool = True
    """graft's fork, since it undoes a delta net's tokens by replay, and drafts in one graph."""
    scratch: bool = False
    """Vulkan, whose attention works outside the compute buffer."""


class Footprint:
    """A model's headers, read once, to be sized under many settings."""

    def __init__(
        self,
        settings: ServeSettings,
        opened: Mapping[str, Model] | None = None,
        build: Build | None = None,
    ) -> None:
        """`build` is asked about an architecture that has no sketch, if it can be."""
        self._opened = dict(opened or {})
        can_ask = build and build.has(SOURCE_FILE) and settings.model.is_file()
        self._settings, self._build = settings, build if can_ask else None
        self._answers: dict[tuple[str, ...], Answer | None] = {}
        self.target = Geometry(
            next(iter(self._opened.values()), None) or open_model(settings.model)
        )

    def _open(self, location: str) -> Model:
        if location not in self._opened:
            self._opened[location] = open_model(location)
        return self._opened[location]

    def _answer(self, settings: ServeSettings) -> Answer | None:
        if self._is_sketched or self._build is None:
            return None
        if (key := tuple(settings.with_ctx(1).arguments())) not in self._answers:
            longest = (self.target.trained_ctx or settings.serving.ctx) * settings.slots
            asked = settings.with_ctx(self._settings.serving.ctx)
            self._answers[key] = ask_engine(asked, self._build, longest)
        return self._answers[key]

    @property
    def is_known(self) -> bool:
        """Whether the sizes are more than a guess."""
        return self._is_sketched or self._answer(self._settings) is not None

    @property
    def _is_sketched(self) -> bool:
        """Whether the rules were written for this architecture, and do not just stand in."""
        unusual = ("expert_count", "attention.sliding_window")
        is_plain = not any(map(self.target.number, unusual))
        return is_plain and known_of(self.target.model.architecture).sketched

    @property
    def state_size(self) -> int:
        return _state(self.target, self.target.trunk)

    def doubts(self, settings: ServeSettings) -> list[str]:
        """Why the sizes are an estimate, if they are."""
        found = []
        architecture = self.target.model.architecture
        if not self.is_known:
            found.append(f"the graph of {architecture} is approximated by a plain decoder's")
        if not self.is_known and self.target.number("attention.sliding_window"):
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
        replays = rules.replays and target.can_replay
        undone = 0 if kind in (None, "model") else draft
        run = Pass(
            cells=padded(padded(settings.serving.ctx, CELL_STEP) // settings.streams, CELL_STEP),
            tokens=min(batch, settings.own.count("--ubatch-size") or _MICRO_BATCH),
            outputs=slots * (1 + max(draft, settings.lookup)),
            cache_types=settings.cache_types,
            snapshots=max(draft, settings.lookup) if settings.adaptive else undone,
            replays=replays,
            on_card=rules.on_card,
            direct_attention=rules.direct_attention,
            keeps_all_rows=settings.invariant or kind in ("head", "sidecar"),
            streams=settings.streams,
            slots=slots,
            scratch=rules.scratch,
        )
        if settings.shares and rules.replays:  # a batch is one prompt's, or is narrow
            widest = max(MAX_INVARIANT_DRAFT + 1, run.outputs // slots)
            run = replace(run, slots=1, outputs=min(run.outputs, widest))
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
                "state record" if replays else "state snapshots",
                lambda blocks: slots * run.snapshots * _state(target, blocks, recorded=replays),
            ),
            Part("compute", card, host),
            # A prompt's attention is lent to the card for the blocks on the CPU too.
            Part("scratch", attention_scratch(target, target.trunk, run), 0),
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
            if kind == "head" and rules.replays and rules.on_card and depth >= first:
                parts.append(Part("draft vocabulary", *_draft_vocabulary(target)))
            if drafter is not target:
                parts.append(
                    placed("drafter weights", *_weights(drafter, rules, with_head=is_head))
                )
            drafting = drafter.head if is_head else drafter.trunk
            cache = _cache(drafter, drafting, run)
            cache += 0 if is_head else slots * _state(drafter, drafter.trunk)
            taps = 1 if is_head else len(drafter.model.metadata.integers(_taps_key(drafter)))
            hidden = 4 * target.width * (batch + slots) * taps
            parts += [
                placed("draft cache", cache, 0, depth if kind == "head" else first),
                Part("draft compute", *(head_buffers if is_head else trunk_buffers)(drafter, run)),
                Part("draft scratch", attention_scratch(drafter, drafting, run), 0),
                # Where there is no card, the rows go to a buffer that is made on first use.
                placed("hidden states", hidden if rules.on_card else 0),
            ]
        if settings.mmproj:
            projector = self._open(settings.mmproj)
            size = _stored(projector.tensors.values(), rules) + _projector_compute(projector)
            stays = settings.own.has("--no-mmproj-offload")
            parts.append(Part("projector", 0, size) if stays else placed("projector", size))
        if answer := self._answer(settings):
            parts = _corrected(parts, answer.at(settings.serving.ctx), rules)
        return [part for part in parts if part.card or part.host]


def _corrected(parts: list[Part], sizes: Sizes, rules: Rules) -> list[Part]:
    """With the engine's caches and compute buffers. Its cache holds any recurrent state too."""
    has_card = any(card for card, _ in sizes.values())
    found = []
    for part in (part for part in parts if part.name not in _STATES):
        card, host = sizes.get(part.name, (part.card, part.host))
        if part.name in sizes and has_card != rules.on_card:  # it is asked for another machine
            is_cache, whole = part.name.endswith("cache"), card + host
            share = part.card / ((part.card + part.host) or 1) if is_cache else rules.on_card
            card, host = round(whole * share), whole - round(whole * share)
        found.append(Part(part.name, card, host))
    return found


def reported_buffers(log: str, device: str = ANY_CARD) -> list[tuple[str, float]]:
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


def _draft_vocabulary(geometry: Geometry) -> tuple[int, int]:
    """The output rows that a head learns, on the card; the embeddings that it reads, pinned."""
    tensors, own = geometry.model.tensors, geometry.head[0].tensors
    table, tokens = tensors.get(TABLE), geometry.vocabulary
    if not (table and tokens):
        return 0, 0
    if listed := own.get("nextn.d2t"):
        learnt, pinned = 0, listed.elements
    elif tokens >= 3 * _SHORT_VOCABULARY:
        learnt = _SHORT_VOCABULARY // 8
        pinned = tokens + _SHORT_VOCABULARY + learnt
    else:
        learnt, pinned = 0, tokens
    pinned *= "nextn.embed_tokens.weight" not in own
    return tensors.get(OUTPUT, table).size * learnt // tokens, table.size * pinned // tokens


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


def _state(geometry: Geometry, blocks: Iterable[Block], recorded: bool = False) -> int:
    """The whole of it or, if `recorded`, what replays one token."""
    heads = padded(geometry.number("ssm.time_step_rank"), 4)
    entry = 3 * geometry.inner_keys + 2 * geometry.inner + heads
    floats = entry if recorded else geometry.state + geometry.conv_state
    return 4 * floats * sum(block.is_recurrent for block in blocks)


def _projector_compute(projector: Model) -> int:
    """Two residual streams, three projections and the feed-forward, for the largest image."""

    def number(name: str) -> int:
        return projector.metadata.integer(f"clip.vision.{name}") or 0

    patches = (number("image_size") // (number("patch_size") or 1)) ** 2
    if "qwen" in (projector.metadata.string("clip.projector_type") or ""):
        patches = 4 * 46 * 46  # any size goes; the server reserves for 46 tokens a side
    return 4 * patches * (5 * number("embedding_length") + number("feed_forward_length"))
