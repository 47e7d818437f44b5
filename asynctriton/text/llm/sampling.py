"""Picks a request's next token from the logits."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from asynctriton.errors import InternalError

_GROUP = 256
_COLDEST = 1e-5


@dataclass(frozen=True)
class Sampler:
    temperature: float
    top_k: int
    top_p: float
    repetition_penalty: float
    random: np.random.Generator

    def pick(self, logits: NDArray[np.float32], earlier: Sequence[int]) -> int:
        """Overwrites `logits`. The options apply in transformers' order."""
        if (penalty := self.repetition_penalty) != 1:
            seen = logits[earlier]
            logits[earlier] = np.where(seen < 0, seen * penalty, seen / penalty)
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise InternalError(f"the model gave a logit of {logits[best]}")
        if self.temperature < _COLDEST:
            return best
        if 0 < self.top_k < len(logits):
            logits[logits < np.partition(logits, -self.top_k)[-self.top_k]] = -np.inf
        logits -= logits[best]
        logits /= self.temperature
        weights = np.exp(logits, out=logits)
        if self.top_p < 1:
            weights *= weights >= _least_weight_in_nucleus(weights, self.top_p)

        # A draw along the cumulative sum would land on another rare token whenever rounding moved
        # the sum, as it does between batches. A race changes only on a tie. Racing groups, and
        # then the winner's tokens, takes few random numbers.
        starts = np.arange(0, len(weights), _GROUP)
        start = int(starts[self._race(np.add.reduceat(weights, starts))])
        return start + self._race(weights[start : start + _GROUP])

    def _race(self, weights: NDArray[np.float32]) -> int:
        return int((weights / self.random.standard_exponential(len(weights))).argmax())


def _least_weight_in_nucleus(weights: NDArray[np.float32], top_p: float) -> float:
    total = float(weights.sum())
    # Tokens below this weight can't fill what top_p leaves out, so they needn't be sorted.
    ranked = np.sort(weights[weights >= (1 - top_p) * total / len(weights)])[::-1]
    last = np.searchsorted(np.cumsum(ranked, dtype=np.float64), top_p * total)
    return float(ranked[min(int(last), len(ranked) - 1)])
