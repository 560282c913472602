"""What a script does to its loaders while it is rehearsed."""

import contextlib
import random
import sys
import time
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

from dsource.patches import patched
from dsource.profiling.tuning.safety import generators
from dsource.profiling.tuning.safety.probe import hearing_opens
from dsource.profiling.tuning.safety.reach import Change, Reach
from dsource.usercode import Line, is_users_file

CONFIGURATIONS = (".yaml", ".yml", ".json", ".toml")
# More are the folds or trials of one training.
_MOST_LOADERS = 12


@dataclass
class Watch:
    """As it is made, it stands for a script that has not been seen to train."""

    before: list[Reach] = field(default_factory=list)  # of each loader, when it was first read
    changes: list[Change] = field(default_factory=list)  # from then until the rehearsal's end
    written: dict[str, Line | None] = field(default_factory=dict)  # files, in that time
    configurations: list[str] = field(default_factory=list)  # files that were read before
    frames: list[FrameType] = field(default_factory=list)  # the user's, that have read a loader
    began_at: int | None = None  # when the first loader was read, in nanoseconds
    prepares_files: bool = False  # the script writes some before that
    seeds_random: bool = True  # Python's global generator

    def may_be_seeded(self, generator: generators.Generator) -> bool:
        if generator is generators.global_generators()["random"]:
            return self.seeds_random
        return generators.may_be_seeded(generator)

    def rewind(self) -> None:
        """Put the loaders' objects back as they were before training, when they had opened and kept nothing yet."""
        for reach in reversed(self.before):
            reach.restore()

    def see_loader(self, roots: tuple[object, ...]) -> None:
        """Call it with a loader's code just before the script first reads that."""
        self.began_at = self.began_at or time.time_ns()
        if len(self.before) < _MOST_LOADERS:
            self.before.append(Reach(roots))
            self.frames += users_frames()

    def see_file(self, file: str, is_writing: bool, line: Line | None) -> None:
        if is_writing and self.before:
            self.written[file] = line
        elif not is_writing and not self.before and Path(file).suffix in CONFIGURATIONS and is_users_file(file):
            self.configurations.append(file)

    def see_held_back(self, files: Iterable[Path]) -> None:
        """Call it with all that the script has changed, by whatever library or program."""
        for file in files:
            with contextlib.suppress(OSError):
                if self.began_at and file.stat().st_mtime_ns > self.began_at:
                    self.written.setdefault(str(file), None)
                elif is_users_file(str(file)) and file.suffix != ".pyc":
                    self.prepares_files = True


def users_frames() -> list[FrameType]:
    """Return the frames of the user's code that are running, innermost first."""
    return [frame for frame, _ in traceback.walk_stack(sys._getframe()) if is_users_file(frame.f_code.co_filename)]


@contextlib.contextmanager
def watching() -> Iterator[Watch]:
    """Give a Watch for the script that is rehearsed inside the block. It is complete once that ends."""
    watch, original = Watch(seeds_random=False), random.seed

    def seed(a: Any = None, version: int = 2) -> None:
        watch.seeds_random = a is not None
        original(a, version)

    with patched(random, "seed", seed), hearing_opens(watch.see_file):
        yield watch
    watch.changes = [change for reach in watch.before for change in reach.again().changes_since(reach)]
