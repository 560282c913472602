"""Replace Keras' `timeseries_dataset_from_array`, which cuts out each window alone, by a gather of a whole batch."""

from collections.abc import Iterator

import tensorflow as tf

from dsource.pipeline.sites import CallSite
from dsource.pipeline.tfdata.hooks import set_site
from dsource.pipeline.tfdata.stage import read_pipeline
from dsource.profiling.tuning.source.operations import ReplaceByHelper
from dsource.profiling.tuning.tfdata import edits
from dsource.profiling.tuning.tfdata.plan import PlanStage, as_plan
from dsource.profiling.tuning.tfdata.proposal import Opening, Proposal, Situation

_HELPER = "timeseries_dataset_from_array"
_NAME = "window_batches"
# Keras' parameters, in its order, with their defaults.
_PARAMETERS = {
    "data": "",
    "targets": "",
    "sequence_length": "",
    "sequence_stride": "=1",
    "sampling_rate": "=1",
    "batch_size": "=128",
    "shuffle": "=False",
    "seed": "=None",
    "start_index": "=None",
    "end_index": "=None",
}


def openings(plan: PlanStage, situation: Situation) -> Iterator[Opening]:
    for stage in plan.stages():
        site = stage.site
        is_helper = site and (site.library, site.called) == ("keras", _HELPER)
        if site and is_helper and stage.kind == "batch" and plan.can_follow(stage):
            yield site, _variants(plan, stage, site)


def _variants(plan: PlanStage, batch: PlanStage, site: CallSite) -> Iterator[Proposal]:
    arrays = [stage.dataset.get_single_element() for stage in batch.stages() if stage.kind == "from_tensors"]
    # Keras' pipeline holds the series and the windows' starts, and then any targets.
    if len(arrays) != 2 + ("targets" in site.arguments):
        return
    data, starts, *targets = arrays
    offsets = tf.range(site.arguments["sequence_length"], dtype=starts.dtype) * site.arguments["sampling_rate"]

    @tf.autograph.experimental.do_not_convert
    def gather(start: tf.Tensor) -> tf.Tensor | tuple[tf.Tensor, tf.Tensor]:
        windows = tf.gather(data, start[:, None] + offsets)
        return (windows, tf.gather(targets[0], start)) if targets else windows

    source = tf.data.Dataset.from_tensor_slices(starts)
    set_site(source, site)
    shuffles = [stage for stage in batch.inputs if stage.kind == "shuffle"]
    new = as_plan(read_pipeline(source)).through([*shuffles, batch])
    new = new.then(lambda dataset: dataset.map(gather, num_parallel_calls=tf.data.AUTOTUNE), like=batch)
    unusual = {name for name, default in _PARAMETERS.items() if f"={site.arguments.get(name)}" != default}
    words = edits.at(batch, f"In place of {_HELPER}, call this function:", _source(unusual))
    operation = ReplaceByHelper(
        call=edits.anchor(batch), words=words, name=_NAME, positional=tuple(_PARAMETERS), define=_source
    )
    yield Proposal(
        plan=plan.replacing(batch, new),
        title=f"Gather whole batches of windows, in place of {_HELPER}",
        operations=(operation,),
        swaps={},
        sharpens_spec=True,
    )


def _source(given: set[str]) -> str:
    """Return a function that gives what Keras' does, with only as much of it as these parameters need."""
    given = given | {"data", "targets", "sequence_length", "batch_size"}
    if "shuffle" in given:
        given.add("seed")
    parameters = ", ".join(name + default for name, default in _PARAMETERS.items() if name in given)
    rate = " * sampling_rate" * ("sampling_rate" in given)
    stride = ", sequence_stride" * ("sequence_stride" in given)
    part = ":".join(name * (name in given) for name in ("start_index", "end_index"))
    part = f"[{part}]".replace("[:]", "")
    lines = [
        f'"""Return the batches of Keras\' {_HELPER}, each gathered at once."""',
        f"data = tf.convert_to_tensor(data{part})",
        f"count = len(data) - (sequence_length - 1){rate}",
        "if targets is not None:",
        "    count = min(count, len(targets))",
        f"    targets = tf.convert_to_tensor(targets{part})",
        f"offsets = tf.range(sequence_length, dtype=tf.int64){rate}",
        f"starts = tf.data.Dataset.range({'0, ' * bool(stride)}count{stride})",
    ]
    if "shuffle" in given:
        lines += [
            "if shuffle:",
            "    seed = np.random.randint(1_000_000) if seed is None else seed",
            f"    order = np.random.RandomState(seed).permutation(np.arange(0, count{stride}, dtype=np.int64))",
            "    starts = tf.data.Dataset.from_tensor_slices(order).shuffle(8 * batch_size, seed=seed)",
        ]
    lines += [
        "",
        "def gather(start):",
        "    windows = tf.gather(data, start[:, None] + offsets)",
        "    return windows if targets is None else (windows, tf.gather(targets, start))",
        "",
        "return starts.batch(batch_size).map(gather, num_parallel_calls=tf.data.AUTOTUNE)",
    ]
    return f"def {_NAME}({parameters}):\n" + "".join(f"    {line}".rstrip() + "\n" for line in lines)
