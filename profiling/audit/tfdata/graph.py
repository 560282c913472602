"""What the traced functions and the specs of a tf.data pipeline show."""

import functools
import re
from typing import cast

from dsource import nest
from dsource.pipeline.randomness import BakedDraws, is_random
from dsource.pipeline.stage import Stage
from dsource.pipeline.tfdata import dataflow, retrace
from dsource.pipeline.tfdata.sizes import Sizes
from dsource.pipeline.tfdata.stage import TfStage
from dsource.profiling.audit.pipeline import Forecast, Pipeline, unfinished_stores
from dsource.profiling.audit.tfdata.buffers import forecast


def as_tf(stage: Stage) -> TfStage:
    return cast(TfStage, stage)


class TfGraph(Pipeline):
    root: TfStage
    shows_stages = True

    @functools.cached_property
    def baked(self) -> dict[Stage, BakedDraws]:
        stages = {stage.function: stage for stage in self.root.data_stages("map", "flat_map", "interleave")}
        found: dict[Stage, BakedDraws] = {}
        for function, draws in retrace.baked_draws(filter(None, stages)).items():
            # With no change in the graph, the draws may only have seeded TensorFlow's own ops.
            if draws.differ or not is_random(stages[function]):
                found[stages[function]] = draws
        return found

    @functools.cached_property
    def shared_stores(self) -> list[Stage]:
        return [store for store in unfinished_stores(self.root) if dataflow.has_other_readers(self.root, as_tf(store))]

    def draws_alter_data(self, stage: Stage) -> bool:
        return dataflow.draws_alter_data(as_tf(stage))

    def shuffles_in_function(self, stage: Stage) -> bool:
        return stage.effects.shuffles_inside or _has_op(stage, "Shuffle")

    def is_fixed_transform(self, stage: Stage, held_out: Pipeline | None) -> bool:
        if not isinstance(held_out, TfGraph):
            return _has_op(stage, "MatMul|Einsum|Gather|Conv")
        own = retrace.fingerprint(as_tf(stage).functions[0])
        return any(retrace.fingerprint(other.function) == own for other in held_out.root.walk() if other.function)

    def cuts_windows(self, batch: Stage) -> bool:
        specs = nest.flatten(batch.inputs[0].dataset.element_spec)
        return len(specs) == 1 and hasattr(specs[0], "shape") and (specs[0].shape.rank or 0) <= 1

    def forecast(self, stage: Stage, *, may_read: bool = False) -> Forecast | None:
        return forecast(as_tf(stage), Sizes())


def _has_op(stage: Stage, pattern: str) -> bool:
    function = as_tf(stage).function
    return function is not None and any(re.search(pattern, op) for op in function.op_types)
