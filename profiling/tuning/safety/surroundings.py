"""What is known of the script in which a loader lives."""

import functools
from collections.abc import Sequence
from types import FrameType

from dsource.pipeline.construction import Caller
from dsource.profiling.tuning.safety.moments import Moments
from dsource.profiling.tuning.safety.watch import Watch
from dsource.profiling.tuning.safety.writes import Values
from dsource.profiling.tuning.source.draft import Sources
from dsource.profiling.tuning.source.operations import Call
from dsource.profiling.tuning.source.uses import Project
from dsource.usercode import Line


class Surroundings:
    """The script around the loaders: its source, when its parts run, and what it was seen to do."""

    def __init__(self, project: Project, watch: Watch, training: Line | None, frames: Sequence[FrameType] = ()) -> None:
        self.project, self.watch, self._training = project, watch, training
        self.values = Values(project, [*watch.frames, *frames])

    @classmethod
    def unknown(cls) -> "Surroundings":
        return cls(Project(Sources({}), []), Watch(), None)

    @functools.cached_property
    def moments(self) -> Moments:
        return Moments(self.project, self._training, self.values)

    def repeats_each_epoch(self, callers: Sequence[Caller]) -> bool:
        """Return whether one of these calls is inside the script's loop over its epochs."""
        return any(self.moments.repeats_each_epoch(Call(each.file, each.line, "", each.end)) for each in callers)
