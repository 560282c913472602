"""What only a running script shows: what its losses compare, which sounds it reads, and what it overwrites."""

import contextlib
import re
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from dsource.elements import is_a, is_tf_dataset
from dsource.patches import Patches
from dsource.pipeline.python.stage import is_library_object
from dsource.profiling.audit.by_index import ByIndex, of_loader
from dsource.profiling.audit.holdings import HeldArray, Holdings
from dsource.profiling.audit.losses import Losses
from dsource.profiling.audit.mutation import Trial, read_twice
from dsource.profiling.audit.sounds import Sounds
from dsource.usercode import Line, user_line

_MOST_LOADERS = 4  # whose holdings are saved at once
_SETS_THE_ORDER = re.compile("epoch|seed|order|ind|idx|perm|shuffl")


@dataclass(frozen=True)
class Effects:
    """What training did to the data that a loader holds."""

    overwritten: list[HeldArray]
    is_stirred: bool  # whether it was shuffled, or told of a new epoch


class Watched:
    """Use `listening` around all that may read the data, and `training` around the script within that."""

    def __init__(self) -> None:
        self.losses, self.sounds = Losses(), Sounds()
        # By the holder's id. Each entry has the holder too, so that the id stays its own.
        self._trials: dict[int, tuple[object, Trial]] = {}
        self._before_training: dict[int, tuple[object, Holdings]] = {}
        self._effects: dict[int, tuple[object, Effects]] = {}
        self._loaders_at: Counter[tuple[Line | None, type]] = Counter()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with contextlib.closing(Patches()) as patches:
            self.sounds.watch(patches)
            yield

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        with contextlib.closing(Patches()) as patches:
            self.losses.watch(patches)
            yield
        for key, (holder, holdings) in self._before_training.items():
            changes = [(array, array.changed_rows()) for array in holdings.arrays]
            overwritten = [array for array, rows in changes if rows.size and not array.was_blank(rows)]
            self._effects[key] = holder, Effects(overwritten, _is_stirred(holdings))
        self._before_training.clear()

    def before_first_read(self, loader: object) -> None:
        """Try a loader while its data is still as it was made. Some changes, such as rounding to zero, soon stop."""
        self._loaders_at[user_line(sys._getframe()), type(loader)] += 1
        if is_tf_dataset(loader) or len(self._before_training) >= _MOST_LOADERS:
            return
        by_index = of_loader(loader)
        if by_index:
            self.try_reading_twice(by_index)
        holder = holder_of(loader)
        samplers = [getattr(loader, name, None) for name in ("sampler", "batch_sampler")]
        if id(holder) not in self._before_training:  # A later loader over the same data set only validates.
            self._before_training[id(holder)] = holder, Holdings(holder, *samplers)

    def try_reading_twice(self, data: ByIndex) -> None:
        is_ready_made = hasattr(data.holder, "get_examples") and is_library_object(data.holder)
        if id(data.holder) not in self._trials and not is_ready_made:
            decoded = self.sounds.count
            trial = read_twice(data)
            self._trials[id(data.holder)] = data.holder, replace(trial, decodes_sounds=self.sounds.count > decoded)

    def trial_of(self, data: ByIndex | None) -> Trial | None:
        if data is None or id(data.holder) not in self._trials:
            return None
        return self._trials[id(data.holder)][1]

    def effects_on(self, loader: object) -> Effects:
        return self._effects.get(id(holder_of(loader)), (None, Effects([], is_stirred=False)))[1]

    def makes_new_loaders(self, line: Line | None) -> bool:
        """Return whether the loop at this line was given one loader after another."""
        return any(where == line and count > 1 for (where, _), count in self._loaders_at.items())


def _is_stirred(holdings: Holdings) -> bool:
    if any(held.is_reordered() for held in holdings.everything):
        return True
    return any(_SETS_THE_ORDER.search(key) for held in holdings.collections for key in held.changed_keys())


def holder_of(loader: object) -> object:
    """Return the object that has a loader's examples."""
    return getattr(loader, "dataset", loader) if is_a(loader, "torch", "DataLoader") else loader
