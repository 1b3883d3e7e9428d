"""The statistics of a fidelity run, gathered window by window in memory that does not grow."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]

_FEWEST_WINDOWS = 5  # for their spread to say anything
_SMALLEST, _LARGEST, _STEP = 1e-12, 1e4, 1e-3  # the histogram's bins are 0.1% wide


@dataclass(frozen=True)
class Estimate:
    value: float
    error: float | None
    """The standard error with tokens taken as independent, as llama-perplexity gives it."""
    window_error: float | None = None
    """The standard error between windows, which allows for neighbouring tokens being alike."""

    @property
    def larger_error(self) -> float | None:
        return max((e for e in (self.error, self.window_error) if e is not None), default=None)

    def exp(self) -> "Estimate":
        value = math.exp(min(self.value, 700))
        return Estimate(value, *(e and value * e for e in (self.error, self.window_error)))


class Mean:
    def __init__(self) -> None:
        self.windows: list[float] = []
        self._count, self._sum, self._squares = 0, 0.0, 0.0

    def add(self, values: Sequence[float]) -> None:
        """One window. All have the same number of tokens."""
        self._count += len(values)
        self._sum += math.fsum(values)
        self._squares += math.fsum(value * value for value in values)
        self.windows.append(math.fsum(values) / len(values))

    def estimate(self) -> Estimate:
        mean, windows = self._sum / self._count, len(self.windows)
        variance = max(0.0, self._squares / self._count - mean * mean)
        return Estimate(
            mean,
            math.sqrt(variance / (self._count - 1)) if self._count > 1 else None,
            float(np.std(self.windows, ddof=1)) / math.sqrt(windows)
            if windows >= _FEWEST_WINDOWS
            else None,
        )


class Quantiles:
    """A histogram on a logarithmic scale. Values below its first bin count as zero."""

    def __init__(self) -> None:
        self._counts = np.zeros(int(math.log(_LARGEST / _SMALLEST) / _STEP), np.int64)
        self.max = 0.0

    def add(self, values: Sequence[float]) -> None:
        bins = np.log(np.maximum(values, _SMALLEST) / _SMALLEST) / _STEP
        np.add.at(self._counts, np.minimum(bins.astype(np.int64), len(self._counts) - 1), 1)
        self.max = max(self.max, *values)

    def estimate(self, share: float) -> Estimate:
        """The error comes from the ranks one binomial deviation away, if there are such ranks."""
        spread = math.sqrt(share * (1 - share) / int(self._counts.sum()))
        low, high = share - spread, share + spread
        error = (self._at(high) - self._at(low)) / 2 if low >= 0 and high <= 1 else None
        return Estimate(self._at(share), error)

    def _at(self, share: float) -> float:
        totals = np.cumsum(self._counts)
        rank = share * (int(totals[-1]) - 1)
        bins = np.searchsorted(totals, [math.floor(rank), math.ceil(rank)], side="right")
        below, above = np.where(bins > 0, _SMALLEST * np.exp((bins + 0.5) * _STEP), 0)
        return min(self.max, float(below + (above - below) * (rank % 1)))


def log_probabilities(logits: NDArray[np.float32]) -> Values:
    shifted = logits.astype(np.float64) - logits.max()
    result: Values = shifted - math.log(np.exp(shifted).sum())
    return result


def kl_divergence(reference: Values, candidate: Values) -> float:
    """In nats, from log-probabilities. A token that the reference rules out adds nothing."""
    weights = np.exp(reference)
    possible = weights > 0
    return max(0.0, float((weights[possible] * (reference[possible] - candidate[possible])).sum()))
