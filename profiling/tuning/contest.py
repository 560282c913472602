"""Deciding from few timings whether one pipeline is faster than another."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

# A smaller gain is not worth an edit.
LEAST_GAIN = 1.05
# Student's t for a one-sided 95% bound, by the number of rounds.
_T = {2: 6.31, 3: 2.92, 4: 2.35, 5: 2.13, 6: 2.02}


@dataclass(frozen=True)
class Outcome:
    wins: bool
    holder_ms: float
    challenger_ms: float

    @property
    def gain(self) -> float:
        return self.holder_ms / self.challenger_ms


def contest(holder: Callable[[], float], challenger: Callable[[], float]) -> Outcome:
    """Time the two in turns, so that drift hits both, until the answer is clear."""
    pairs: list[tuple[float, float]] = []
    while (wins := verdict([old / new for old, new in pairs])) is None:
        if len(pairs) % 2:
            pairs.append((holder(), challenger()))
        else:
            new = challenger()
            pairs.append((holder(), new))
    return Outcome(wins, statistics.median(old for old, _ in pairs), statistics.median(new for _, new in pairs))


def verdict(gains: Sequence[float]) -> bool | None:
    """Whether paired gains show a win beyond noise; None if another round is needed."""
    if len(gains) < 2:
        return False if gains and gains[0] < 0.6 else None
    logs = [math.log(gain) for gain in gains]
    mean = statistics.fmean(logs)
    margin = _T[len(gains)] * statistics.stdev(logs) / math.sqrt(len(gains))
    # Two rounds can agree by luck, so they settle only gains that noise does not reach.
    is_clear = min(gains) > 1.5 or (len(gains) > 2 and (mean > margin or min(gains) > 1.25))
    if is_clear and mean > math.log(LEAST_GAIN):
        return True
    if len(gains) == max(_T):
        # One round that a neighbour disturbed must not hide a gain that all the others show.
        return sorted(gains)[1] > 1.15
    return False if max(gains) < 1.25 and mean < math.log(LEAST_GAIN) else None
