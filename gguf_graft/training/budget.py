"""How a run shares out this machine's memory, its disk and the user's time."""

from __future__ import annotations

import math
import shutil
from dataclasses import dataclass

from gguf_graft.errors import InputError, OutputError
from gguf_graft.host import machine
from gguf_graft.host.machine import Card
from gguf_graft.progress import Observer
from gguf_graft.serving.arguments import Arguments
from gguf_graft.serving.memory.geometry import OUTPUT, TABLE, Geometry
from gguf_graft.storage import Model
from gguf_graft.training.lesson import Lesson, TrainOptions
from gguf_graft.training.prompting import ROW
from gguf_graft.training.ranks import Ranks
from gguf_graft.training.work import Work

DRAFTS = 3  # that a head learns, and is scored with
LOGITS_AT_ONCE = 1 << 27
TABLE_ON_CARD = 1 << 28  # bytes; a larger embedding table stays on the host

_GB = 10**9
_USUAL_VRAM = 10 * _GB  # leaves room on a 12 GB card; more than this is taken only if asked for
_CUDA_CONTEXT = 0.7 * _GB
_LANE = 0.3 * _GB  # an engine context's own buffers
_MOST_SLOTS, _CPU_SLOTS, _MOST_LANES = 256, 32, 8
_LEAST_TOKENS = 50_000
_AMPERE = 80


@dataclass(frozen=True)
class Writing:
    """`lanes` contexts of `slots` conversations each. One samples while another computes."""

    lanes: int
    slots: int
    gpu_layers: int
    threads: int


@dataclass(frozen=True)
class Learning:
    on_card: bool
    batch: int
    """The tokens of one pass."""
    threads: int


@dataclass(frozen=True)
class Schedule:
    """In seconds from the run's start: the ends of writing, of learning and of the run."""

    written: float
    learnt: float
    scored: float


class Budget:
    def __init__(
        self, model: Model, lesson: Lesson, options: TrainOptions, cards: list[Card], ranks: Ranks
    ) -> None:
        self._model, self._lesson, self._options, self._ranks = model, lesson, options, ranks
        self._sizes = Geometry(model)
        threads = Arguments().count("--threads", "LLAMA_ARG_THREADS") or machine.physical_cores()
        self._threads = max(1, threads // ranks.local_count)
        self._host = machine.usable_memory() / ranks.local_count
        self._card = 0.0
        if cards:
            free = cards[ranks.local_rank % len(cards)].free + _CUDA_CONTEXT / 2
            wanted = options.vram or max(_USUAL_VRAM, model.size + 4 * _GB)
            self._card = min(wanted, free / math.ceil(ranks.local_count / len(cards)))

    def writing(self, length: int) -> Writing:
        sizes, tensors = self._sizes, self._model.tensors
        slot = 8 * sizes.vocabulary + sum(
            4 * (sizes.state + sizes.conv_state) * block.is_recurrent
            + 2 * length * block.kv_heads * (sizes.key_size + sizes.value_size)
            for block in sizes.trunk
        )
        weights = self._model.size - (tensors[TABLE].size if OUTPUT in tensors else 0)
        room = self._card - _CUDA_CONTEXT - weights
        if room >= _LANE + slot:
            slots = int(min((room - _LANE) / slot, _MOST_SLOTS))
            lanes = int(min(room / (_LANE + slots * slot), self._threads / 2, _MOST_LANES))
            return Writing(max(lanes, 1), slots, -1, 1 if lanes > 1 else self._threads)
        slots = int(min(self._host / 4 / slot, _CPU_SLOTS))
        if slots < 1:
            raise self._too_little("writing replies", 4 * slot)
        blocks = len(sizes.trunk) * (self._card - _CUDA_CONTEXT - _LANE) / (weights + slots * slot)
        return Writing(1, slots, max(0, min(int(blocks) - 1, len(sizes.trunk))), self._threads)

    def learning(self, observer: Observer) -> Learning:
        if self._card:
            is_half = min(map(int, machine.card_architectures()), default=_AMPERE) >= _AMPERE
            fixed, each = self._learning_needs(2 if is_half else 4)
            fixed += TABLE_ON_CARD + 1.3 * _CUDA_CONTEXT
            if self._card >= fixed + ROW * each:
                return Learning(True, int((self._card - fixed) / each), self._threads)
            observer.note(
                f"Learning needs {_gb(fixed + ROW * each)} on the card and has {_gb(self._card)}, "
                "so it runs on the CPU. A short --draft-vocab needs less"
            )
        fixed, each = self._learning_needs(4)
        fixed += 4 * self._lesson.shape.width * self._lesson.shape.vocabulary
        if self._host < fixed + ROW * each:
            raise self._too_little("training this head", fixed + ROW * each)
        return Learning(False, int(min((self._host - fixed) / each, 4 * ROW)), self._threads)

    def tokens(self, work: Work) -> int:
        """The most that this process may write, leaving the disk room for all that follows."""
        # Two checkpoints, the head in three forms, and the graft that is scored.
        besides = 22 * self._lesson.shape.parameters + self._model.size * 1.1
        free = shutil.disk_usage(work.folder).free + work.size
        each, asked = 2 * self._lesson.shape.width + 4, self._options.tokens
        sharers = self._ranks.local_count
        needed = besides + each * (asked or _LEAST_TOKENS) * sharers / self._ranks.count
        if free < needed:
            fewer = ", or give fewer --tokens" if asked else ""
            raise OutputError(
                f"{work.folder.parent} has {_gb(free)} free, and training needs {_gb(needed)}",
                f"Free some space, or name a larger disk with --work{fewer}.",
            )
        if asked:
            return math.ceil(asked / self._ranks.count)
        return int(max(0.7 * (free - besides) / each, _LEAST_TOKENS) / sharers)

    def schedule(self, writing: Writing, learning: Learning) -> Schedule:
        """Writing and learning share the time by their arithmetic, for three epochs."""
        shape = self._lesson.shape
        usual = min(10 * (shape.parameters / 4e6) ** 0.5, 120) * (1 if self._card else 4)
        seconds = 60 * (self._options.minutes or min(max(round(usual), 1), 240))
        # Scoring copies the model and loads it, twice where there is a head to compare with.
        scoring = min(0.04 * seconds + 8 + self._model.size / 1e8, seconds / 3, 600)
        trunk = 2 * sum(tensor.elements for tensor in self._model.tensors.values())
        matrix = self._lesson.draft_vocabulary * shape.width
        head = 3 * (DRAFTS * 6 * (shape.parameters + matrix) + 4 * matrix)
        # A card decodes far below its rate, and the CPU learns far below a card's.
        cost = trunk * (8 if writing.gpu_layers < 0 else 100)
        share = cost / (cost + head * (1 if learning.on_card else 100))
        working = seconds - scoring
        return Schedule(working * min(max(share, 0.25), 0.7), working, seconds)

    def _learning_needs(self, size: int) -> tuple[float, float]:
        """With numbers of `size` bytes: what is always held, and what each token of a pass adds."""
        shape, vocabulary = self._lesson.shape, self._lesson.draft_vocabulary
        weights = shape.parameters * (10 if size == 2 else 16)
        logits = 4 * min(LOGITS_AT_ONCE, DRAFTS * 32_768 * vocabulary)
        traced = 5 * shape.ffn + 16 * shape.width + 12 * shape.heads * shape.key_size
        return weights + size * (vocabulary * shape.width + logits), DRAFTS * size * traced

    def _too_little(self, job: str, needed: float) -> InputError:
        return InputError(
            f"too little memory: {job} needs {_gb(needed)}, and {_gb(self._host)} are free",
            "Close other programs, or give a short --draft-vocab, which needs less.",
        )


def _gb(size: float) -> str:
    return f"{size / _GB:.2f} GB"
