"""The pairs of an eval and a training example that are the same, with the indices by which the user finds them."""

import functools
from dataclasses import dataclass

import numpy as np

from dsource import elements
from dsource.nest import KeyPath
from dsource.profiling.audit import near_copies, pixels
from dsource.profiling.audit.epoch import by_path
from dsource.profiling.audit.evidence import ModeData
from dsource.profiling.audit.two_epochs import same_places
from dsource.profiling.reports.audit import Copy
from dsource.profiling.reports.record import Picture

LEAST_SEARCHED = 64
_MOST_LISTED, _MOST_DRAWN, _IN_A_ROW = 1000, 24, 8
# With so many likely copies, chance explains few of them, and they are all listed.
_MANY = 0.04


@dataclass(frozen=True)
class Pair:
    """Two places in the first epochs that were read."""

    eval: int
    train: int
    evidence: float | None = None  # None for an exact copy


def exact_pairs(train: ModeData, held_out: ModeData) -> list[Pair]:
    _, here, there = np.intersect1d(held_out.first.keys, train.first.keys, return_indices=True)
    return [Pair(*pair) for pair in sorted(zip(here.tolist(), there.tolist(), strict=True))]


def near_pairs(train: ModeData, held_out: ModeData, path: KeyPath) -> tuple[list[Pair], int]:
    """Return the near copies among the pictures at `path`, the likeliest first, and how many were looked for."""
    searched, wanted = train.first.sketches.thumbnails(path), held_out.first.sketches.thumbnails(path)
    if searched is None or wanted is None:
        return [], 0
    there, here = distinct_places(train, len(searched)), distinct_places(held_out, len(wanted))
    here = here[~np.isin(held_out.first.keys[here], train.first.keys)]
    if len(there) < LEAST_SEARCHED or not len(here):
        return [], 0
    matches = near_copies.best_matches(wanted[here], searched[there]).above(near_copies.LIKELY)
    if len(matches.probes) <= _MANY * matches.tried + 2:
        matches = matches.above(near_copies.SURE)
    found = zip(here[matches.probes].tolist(), there[matches.partners].tolist(), matches.evidence.tolist(), strict=True)
    return [Pair(*pair) for pair in found], matches.tried


def distinct_places(data: ModeData, count: int) -> np.ndarray:
    """Return one of the first `count` places for each example, which oversampling or further passes bring again."""
    return np.sort(np.unique(data.first.keys[:count], return_index=True)[1])


class Listing:
    """Pairs as the report gives them. An index is the data's own where that can be found, and else a place."""

    def __init__(self, pairs: list[Pair], train: ModeData, held_out: ModeData, path: KeyPath | None) -> None:
        self._pairs = pairs[:_MOST_LISTED]
        self._eval = _Side(held_out, [pair.eval for pair in self._pairs], path)
        self._train = _Side(train, [pair.train for pair in self._pairs], path)

    @property
    def copies(self) -> tuple[Copy, ...]:
        return tuple(
            Copy(
                eval=self._eval.indices[rank],
                train=self._train.indices[rank],
                exact=pair.evidence is None,
                evidence=pair.evidence and round(pair.evidence, 1),
                eval_name=self._eval.name(rank),
                train_name=self._train.name(rank),
            )
            for rank, pair in enumerate(self._pairs)
        )

    @property
    def shuffled_modes(self) -> list[str]:
        """The modes whose indices are only places in an order that does not come again."""
        return [str(side.data.mode) for side in (self._eval, self._train) if not side.is_lasting]

    def picture(self) -> Picture | None:
        above, below = self._eval.pictures(), self._train.pictures()
        if not (above and below):
            return None
        rows = []
        for start in range(0, len(above), _IN_A_ROW):
            rows += [above[start : start + _IN_A_ROW], below[start : start + _IN_A_ROW]]
        caption = f"The first {len(above)} pairs, from left to right: each eval picture above its copy in train."
        return Picture(caption=caption, png=pixels.contact_sheet(rows))


class _Side:
    """The examples of one mode that are in the pairs."""

    def __init__(self, data: ModeData, places: list[int], path: KeyPath | None) -> None:
        self.data, self._places, self._path = data, places, path
        is_in_order = same_places(data)
        own = None if is_in_order and not data.by_index else self._own_indices()
        self.indices = own or places
        self.is_lasting = bool(own) or is_in_order
        self._by_index = data.by_index if own and data.by_index and data.by_index.counts_examples else None
        self._names = data.inputs.example_ids() if self._by_index else None

    def name(self, rank: int) -> str | None:
        index = self.indices[rank]
        if self._names is None or str(self._names[index]).endswith(f"[{index}]"):  # That would add nothing.
            return None
        return str(self._names[index])

    def pictures(self) -> list[np.ndarray]:
        """Return the first pictures: whole if they can be asked for, and else as the grey thumbnails."""
        thumbnails = self.data.first.sketches.thumbnails(self._path) if self._path else None
        if self._path is None or thumbnails is None:
            return []
        places = [place for place in self._places[:_MOST_DRAWN] if place < len(thumbnails)]
        whole = [self.data.inputs.run(functools.partial(self._whole, each)) for each in self.indices[: len(places)]]
        return [thumbnails[place] if each is None else each for place, each in zip(places, whole, strict=True)]

    def _whole(self, index: int) -> np.ndarray | None:
        if self._by_index is None:
            return None
        batch = by_path(elements.to_numpy(self._by_index.read([index])[0])).get(self._path or ())
        pictures = None if batch is None else pixels.as_pictures(batch)
        return None if pictures is None else pictures[0]

    def _own_indices(self) -> list[int] | None:
        """Find the examples again in the data's own order: by their hashes or, if augmented anew, their looks."""
        ordered = self.data.in_own_order
        if ordered is None or not ordered.count:
            return None
        keys, firsts = np.unique(ordered.keys, return_index=True)
        index_of = dict(zip(keys.tolist(), firsts.tolist(), strict=True))
        indices = np.array([index_of.get(key, -1) for key in self.data.first.keys[self._places].tolist()])
        lost = np.flatnonzero(indices < 0)
        if not lost.size:
            return indices.tolist()
        if self._path is None or not ordered.complete:
            return None
        wanted, searched = (epoch.sketches.thumbnails(self._path) for epoch in (self.data.first, ordered))
        if wanted is None or searched is None or len(searched) < LEAST_SEARCHED or max(self._places) >= len(wanted):
            return None
        matches = near_copies.best_matches(wanted[self._places][lost], searched)
        indices[lost[matches.probes]] = matches.partners
        return indices.tolist()
