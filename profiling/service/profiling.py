"""`profile` through the tf.data service. The workers cannot be seen into, so the stages are timed on a copy here."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any

from dsource import DataSource
from dsource.errors import DsourceError
from dsource.explain import summary
from dsource.pipeline.tfdata.hooks import watch_call_sites
from dsource.profiling.measure.pipeline import Blame, Pipeline, open_pipeline
from dsource.profiling.measure.profiler import Settings, run_profile
from dsource.profiling.measure.tf_pipeline import TfPipeline
from dsource.profiling.results import Profile
from dsource.profiling.service.division import Division
from dsource.profiling.service.shares import without_caches
from dsource.profiling.service.source import ServedSource, require_dataset
from dsource.profiling.watchdog import Pulse
from dsource.units import format_ms


@dataclasses.dataclass(kw_only=True)
class ServedPipeline(TfPipeline):
    """`batches` come from the workers, while `root` is the pipeline that they run."""

    alone: Profile | None = None  # of one copy in this process

    def steady_state(self, seconds: float, pulse: Pulse, cleanup: contextlib.ExitStack) -> None:
        """On the workers, every epoch is like the first."""

    def blame(self, seconds: float, pulse: Pulse, **timing: Any) -> Blame:
        if self.alone is None:
            return Blame((), None)
        if choke := self.alone.choke:
            # Workers would leave a cache out.
            choke = dataclasses.replace(choke, advice=tuple(idea for idea in choke.advice if ".cache(" not in idea))
        return Blame(self.alone.stages, choke)

    def diagnose_stall(self) -> str:
        return "The service's workers sent nothing."

    def explain(self, error: Exception) -> DsourceError:
        return DsourceError(f"The pipeline failed on the tf.data service. {summary(error)}")


def profile_served(
    source: DataSource,
    make_model: Callable[[Pipeline], Any] | None,
    settings: Settings,
    *,
    serve: Callable[[DataSource, str], Any],
) -> Profile:
    opened = open_pipeline(source, settings.mode, settings.batch_size, needs_batches=make_model is not None)
    require_dataset(opened.batches)
    served: ServedSource = serve(opened.source, opened.mode)
    with watch_call_sites():
        dataset = served.portable_inputs(opened.batch_size)
    parts = (opened.source, opened.mode, opened.batch_size)
    pipeline = ServedPipeline.of(*parts, dataset, needs_batches=False)
    pipeline.batches = served.read(dataset)
    count = len(served.service.workers)
    where = f"Timed through the tf.data service at {served.service.address}, with {count} worker{'s' * (count > 1)}."

    copy = TfPipeline.of(*parts, without_caches(pipeline.root), needs_batches=False)
    try:
        pipeline.alone = run_profile(copy, None, dataclasses.replace(settings, step_time=None, trace=None))
        where += (
            " The stages, the choke point and the estimate are those of one copy of the pipeline in this process, "
            f"which takes {format_ms(pipeline.alone.step_ms.input)} a batch."
        )
    except DsourceError as error:
        where += f" There are no stages and no estimate, because the pipeline does not run on this machine: {error}"
    pipeline.notes = [*opened.notes, where, *_division_notes(Division(dataset, count))]
    return _with_local_scaling(run_profile(pipeline, make_model, settings), pipeline.alone)


def _division_notes(division: Division) -> list[str]:
    notes = []
    if any(stage.kind == "cache" for stage in division.root.walk()):
        notes.append("Workers keep nothing between epochs, so the cache was left out.")
    if working := [stage for stage in division.reader_stages if stage.kind not in ("take", "prefetch", "with_options")]:
        notes.append(f"The stages from `{working[0].kind}` on run in this process, so more workers do not help them.")
    return notes


def _with_local_scaling(profile: Profile, alone: Profile | None) -> Profile:
    """The reader's own time and CPU say nothing of what the pipeline needs."""
    if profile.scaling is None or alone is None:
        return dataclasses.replace(profile, scaling=None)
    per_ms = profile.scaling.devices / profile.scaling.step_ms
    scaling = dataclasses.replace(
        profile.scaling,
        cores=(alone.machine.input_cpu_ms or 0.0) * per_ms,
        workers=max(1, math.ceil(alone.step_ms.input * per_ms)),
    )
    return dataclasses.replace(profile, scaling=scaling)
