"""What a head is to learn, and how hard: the user's choices with the defaults filled in."""

from __future__ import annotations

import math
from dataclasses import dataclass

from gguf_graft.errors import InputError
from gguf_graft.storage import Model
from gguf_graft.surgery.requantize import QUANTS
from gguf_graft.training import weights
from gguf_graft.training.shape import HeadShape

_EPOCHS = 4
_NEW_RATE, _TUNING_RATE = 0.015, 0.004
_LEAST_VOCABULARY = 32
_FARTHEST = 32_768  # that positions jump to


@dataclass(frozen=True)
class TrainOptions:
    """None leaves a choice to graft, which makes it for the model and the machine."""

    minutes: float | None = None
    tokens: int | None = None
    """The most that the model writes."""
    epochs: float | None = None
    learning_rate: float | None = None
    """The size of a step, as a share of the size of the weights."""
    draft_vocab: int | None = None
    """The tokens that the head can draft; 0 for all."""
    quant: str = "Q8_0"
    vram: int | None = None
    cpu: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("minutes", "tokens", "epochs", "learning_rate", "vram"):
            value, option = getattr(self, name), "--" + name.replace("_", "-")
            if value is not None and not 0 < value < math.inf:
                raise InputError(f"{option} cannot be {value:g}", "Give a number above 0.")
        if self.seed < 0:
            raise InputError(f"--seed cannot be {self.seed}", "Give 0 or more.")
        if self.draft_vocab and self.draft_vocab < _LEAST_VOCABULARY:
            hint = f"Give {_LEAST_VOCABULARY} or more, or 0 for the whole vocabulary."
            raise InputError(f"--draft-vocab cannot be {self.draft_vocab}", hint)
        if self.quant.upper() not in (*QUANTS, "F16"):
            hint = f"Use {', '.join(QUANTS)} or F16."
            raise InputError(f"cannot store a head as {self.quant}", hint)


@dataclass(frozen=True)
class Lesson:
    shape: HeadShape
    draft_vocabulary: int
    epochs: float
    rate: float
    context: int
    seed: int

    @classmethod
    def of(cls, model: Model, start: Model | None, options: TrainOptions) -> Lesson:
        shape = HeadShape.of(model, start)
        size = shape.usual_draft_vocabulary
        if start:
            weights.head_names(start, shape)
            own = weights.draft_tokens(start)
            size = shape.vocabulary if own is None else len(own)
        if options.draft_vocab is not None:
            size = min(options.draft_vocab or shape.vocabulary, shape.vocabulary)
        return cls(
            shape,
            size,
            options.epochs or _EPOCHS,
            options.learning_rate or (_TUNING_RATE if start else _NEW_RATE),
            min(model.metadata.integer(model.key("context_length")) or _FARTHEST, _FARTHEST),
            options.seed,
        )
