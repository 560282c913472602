"""`profile` through the tf.data service. The workers cannot be seen into, so the stages are timed on a copy here."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from dsource import elements
from dsource.errors import DsourceError
from dsource.explain import summary
from dsource.inputs import DEFAULT_BATCH_SIZE, Inputs, open_inputs
from dsource.nest import Element
from dsource.pipeline.kinds import Yields
from dsource.profiling.measure.profiler import Settings, run_profile
from dsource.profiling.probes.base import Blame, InputTime, T
from dsource.profiling.probes.tfdata.probe import TfProbe
from dsource.profiling.results import Profile
from dsource.profiling.service.division import Division
from dsource.profiling.service.parts import without_stores
from dsource.profiling.service.served import ServedData
from dsource.reading import supervised
from dsource.units import format_ms

if TYPE_CHECKING:
    import keras


class ServedProbe(TfProbe):
    local: Profile | None = None  # of one copy of the pipeline in this process

    def run(self, read: Callable[[], T]) -> T:
        try:
            return supervised(read, timeout=self.inputs.timeout, diagnose=lambda: "The service's workers sent nothing.")
        except DsourceError:
            raise
        except Exception as error:
            raise DsourceError(f"The pipeline failed on the tf.data service. {summary(error)}") from error

    def prepare(self, seconds: float, *, needs_batches: bool) -> Iterable[Element]:
        return self.inputs.batches  # On the workers, every epoch is like the first.

    def blame(self, seconds: float, alone: InputTime) -> Blame:
        if self.local is None:
            return Blame((), None)
        choke = self.local.choke
        if choke:  # Workers would leave a cache out.
            choke = dataclasses.replace(choke, advice=tuple(idea for idea in choke.advice if ".cache(" not in idea))
        return Blame(self.local.stages, choke)


def profile_served(
    inputs: Inputs,
    make_model: Callable[[Inputs], "keras.Model"] | None,
    settings: Settings,
    *,
    serve: Callable[..., ServedData],
) -> Profile:
    """Profile open data on batches from the workers. `serve` takes the arguments of `ServedData`, but the service."""
    notes = []
    with contextlib.ExitStack() as stack:
        original: Element = inputs.loader.original
        if elements.is_tf_dataset(original) and not inputs.is_batched:
            if make_model:
                size, mode = inputs.batch_size or DEFAULT_BATCH_SIZE, inputs.mode
                inputs = stack.enter_context(open_inputs(lambda mode: original.batch(size), mode))
                notes.append(f"The data set is not batched, so it was profiled with .batch({size}) added.")
            else:
                notes.append("The data set is not batched, so these times are for single elements.")
        served = serve(inputs, only_looks=True)
        probe = ServedProbe(inputs)
        count = len(served.service.workers)
        where = (
            f"Timed through the tf.data service at {served.service.address}, with {count} worker{'s' * (count > 1)}."
        )
        try:
            with open_inputs(without_stores(served.division.root)) as copy:
                probe.local = run_profile(copy, None, dataclasses.replace(settings, step_time=None, trace=None))
            where += (
                " The stages, the choke point and the estimate are those of one copy of the pipeline in this process, "
                f"which takes {format_ms(probe.local.step_ms.input)} a batch."
            )
        except DsourceError as error:
            where += f" There are no stages and no estimate, because the pipeline does not run on this machine: {error}"
        probe.notes += [*notes, where, *_division_notes(served.division)]
        return _with_local_scaling(run_profile(inputs, make_model, settings, probe), probe.local)


def _division_notes(division: Division) -> list[str]:
    stores = {
        stage.kind for stage in division.root.walk() if stage.traits.stores and stage not in division.reader_stages
    }
    notes = [f"Workers keep nothing between epochs, so the {kind} was left out." for kind in sorted(stores)]
    for stage in division.reader_stages:
        if not stage.traits.is_transparent and stage.traits.yields is not Yields.FIRST:
            return [*notes, f"The stages from `{stage.kind}` on run in this process, so more workers do not help them."]
    return notes


def _with_local_scaling(profile: Profile, local: Profile | None) -> Profile:
    """Return the profile with the local copy's estimate. The reader's time and CPU say nothing of the pipeline's."""
    if profile.scaling is None or local is None:
        return dataclasses.replace(profile, scaling=None)
    per_ms = profile.scaling.devices / profile.scaling.step_ms
    cores = (local.machine.input_cpu_ms or 0.0) * per_ms
    workers = max(1, math.ceil(local.step_ms.input * per_ms))
    return dataclasses.replace(profile, scaling=dataclasses.replace(profile.scaling, cores=cores, workers=workers))
