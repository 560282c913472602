"""Building a new Dataset from a tree of stages. The original is never changed."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import tensorflow as tf
from tensorflow.python.data.ops import dataset_ops, interleave_op, map_op, structured_function
from tensorflow.python.data.util import nest, random_seed

from dsource.profiling.tfdata.construction import set_site
from dsource.profiling.tfdata.stage import Stage, stored_arguments

# Stages whose stored arguments are known to describe them fully. Every other stage is opaque.
_REBUILDABLE = frozenset(
    {
        *("map", "filter", "flat_map", "interleave", "take_while", "scan", "group_by_window", "window"),
        *("batch", "padded_batch", "unbatch", "rebatch", "shuffle", "cache", "prefetch", "repeat"),
        *("take", "skip", "shard", "unique", "ignore_errors", "assert_cardinality", "with_options"),
        *("zip", "concatenate", "sample_from_datasets"),
    }
)
_PARALLEL_CLASSES = {"map": map_op._ParallelMapDataset, "interleave": interleave_op._ParallelInterleaveDataset}

Edit = Callable[[Stage, list[tf.data.Dataset]], tf.data.Dataset | None]


class OpaqueStageError(Exception):
    """A stage that dsource does not know how to rebuild lies downstream of a change."""

    def __init__(self, stage: Stage) -> None:
        super().__init__(f"dsource cannot rebuild the `{stage.kind}` stage")
        self.stage = stage


def can_rebuild(stage: Stage) -> bool:
    module = type(stage.node).__module__
    is_stock = module.startswith(("tensorflow.python.data.ops.", "tensorflow.python.data.experimental.ops.cardinality"))
    # The reader behind TFRecordDataset(num_parallel_reads=n) is an older interleave with other arguments.
    return is_stock and stage.kind in _REBUILDABLE and not module.endswith(".readers")


def transform(stage: Stage, edit: Edit) -> tf.data.Dataset:
    """Apply `edit(stage, its new inputs)` from the sources down. Where it returns None the stage is kept.

    Stages with nothing changed upstream are shared with the original, their caches included.
    """
    inputs = [transform(feeder, edit) for feeder in stage.inputs]
    edited = edit(stage, inputs)
    if edited is not None:
        return edited
    unchanged = all(new is old.dataset for new, old in zip(inputs, stage.inputs, strict=True))
    return stage.dataset if unchanged else rebuild(stage, inputs)


def rebuild(stage: Stage, inputs: Sequence[tf.data.Dataset], **changes: Any) -> tf.data.Dataset:
    """The same stage on other inputs, with some arguments changed (`num_parallel_calls=8`).

    Its function is traced again only if the input's spec differs. A shuffle keeps its seed, but one without a seed
    draws a new order, also under `reshuffle_each_iteration=False`. A cache starts empty.
    """
    if not can_rebuild(stage):
        raise OpaqueStageError(stage)
    original = stage.node
    arguments = stored_arguments(original) | _input_arguments(stage, inputs) | changes
    build = type(original)
    if changes.get("num_parallel_calls") and stage.kind in _PARALLEL_CLASSES:
        build = _PARALLEL_CLASSES[stage.kind]
        arguments.pop("force_synchronous", None)
        arguments.setdefault("deterministic", None)
    traced = [value for value in arguments.values() if hasattr(value, "_func")]
    arguments = {name: getattr(value, "_func", value) for name, value in arguments.items()}
    same_spec = inputs[0].element_spec == stage.inputs[0].dataset.element_spec
    with _reusing(traced if same_spec else []), _same_seed(stage, changes):
        rebuilt = build(**arguments)
    if original is not stage.dataset and rebuilt.element_spec == original.element_spec:
        rebuilt = dataset_ops._RestructuredDataset(rebuilt, stage.dataset.element_spec)
    set_site(rebuilt, stage.site)
    return rebuilt


def restarted(stage: Stage) -> tf.data.Dataset:
    """A `Dataset.random` like that of the stage, at its first epoch."""
    with mock.patch.object(random_seed, "get_seed", lambda _: (stage.node._seed, stage.node._seed2)):
        dataset = tf.data.Dataset.random(rerandomize_each_iteration=stage.node._rerandomize)
    set_site(dataset, stage.site)
    return dataset


def _input_arguments(stage: Stage, inputs: Sequence[tf.data.Dataset]) -> dict[str, Any]:
    match stage.kind:
        case "zip":
            return {"datasets": nest.pack_sequence_as(stage.node._datasets, list(inputs))}
        case "concatenate":
            return {"input_dataset": inputs[0], "dataset_to_concatenate": inputs[1]}
        case "sample_from_datasets":
            return {"selector_input": inputs[0], "data_inputs": list(inputs[1:])}
        case "with_options":
            return {"input_dataset": inputs[0], "options": tf.data.Options().merge(stage.node._options_attr)}
        case "ignore_errors":
            return {"input_dataset": inputs[0], "log_warning": False}
    return {"input_dataset": inputs[0]}


@contextlib.contextmanager
def _reusing(traced: list[Any]) -> Iterator[None]:
    """Tracing again would rerun the user's Python, which may draw other constants or see other closures."""
    trace = structured_function.StructuredFunctionWrapper

    def reuse(function: Any, *args: Any, **kwargs: Any) -> Any:
        return next((old for old in traced if old._func is function), None) or trace(function, *args, **kwargs)

    with mock.patch.object(structured_function, "StructuredFunctionWrapper", reuse):
        yield


def _same_seed(stage: Stage, changes: dict[str, Any]) -> contextlib.AbstractContextManager[Any]:
    """TensorFlow would mix in the global seed again, which also fails for a seed that is a symbolic tensor."""
    if stage.kind != "shuffle" or ("seed" in changes and not tf.is_tensor(changes["seed"])):
        return contextlib.nullcontext()
    seeds = (changes["seed"],) * 2 if "seed" in changes else (stage.node._seed, stage.node._seed2)
    return mock.patch.object(random_seed, "get_seed", lambda _: seeds)
