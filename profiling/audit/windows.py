"""Windows of one series that are on both sides of a split."""

from dataclasses import dataclass

import numpy as np

_PROBES = 600


@dataclass(frozen=True)
class Overlaps:
    """Of `tried` windows, `found` run on into a window of the other set, which starts at least `stride` later."""

    tried: int
    found: int
    stride: int

    @property
    def share(self) -> float:
        return self.found / max(self.tried, 1)


def overlapping_windows(wanted: np.ndarray, searched: np.ndarray) -> Overlaps:
    """Count the `wanted` sequences inside which one of `searched` starts and then runs alike.

    A window that starts earlier does not count: a sound split by time has those where its two parts meet.
    """
    length = min(wanted.shape[1], searched.shape[1])
    least = (length + 1) // 2
    if np.array_equal(wanted[:64], np.round(wanted[:64])):  # Short runs of tokens or counts recur by themselves.
        least = max(least, 16)
    starts = {hash(row.tobytes()): index for index, row in enumerate(searched[:, :least])}
    probes = np.random.default_rng(0).permutation(len(wanted))[:_PROBES]
    shifts = []
    for probe in probes:
        window = wanted[probe, :length]
        for shift in range(1, length - least + 1):
            partner = starts.get(hash(window[shift : shift + least].tobytes()))
            if partner is None or not np.array_equal(window[shift:], searched[partner, : length - shift]):
                continue
            if np.count_nonzero(np.diff(window[shift:])) >= least / 2:  # Padding and flat stretches are alike anyway.
                shifts.append(shift)
            break
    return Overlaps(len(probes), len(shifts), min(shifts, default=length))
