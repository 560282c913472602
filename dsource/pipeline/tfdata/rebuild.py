"""Making one stage again, on other inputs or with other arguments. The original is never changed."""

import contextlib
from collections.abc import Callable, Sequence

import tensorflow as tf
from tensorflow.python.data.ops import dataset_ops, interleave_op, map_op, structured_function
from tensorflow.python.data.util import nest, random_seed

from dsource.nest import Element, Specs
from dsource.patches import patched
from dsource.pipeline.tfdata.hooks import set_site
from dsource.pipeline.tfdata.stage import TfStage, stored_arguments

_STOCK_MODULES = (
    "tensorflow.python.data.ops.",
    "tensorflow.python.data.experimental.ops.cardinality",
    "tensorflow.python.data.experimental.ops.prefetching_ops",
)
_PARALLEL_CLASSES = {"map": map_op._ParallelMapDataset, "interleave": interleave_op._ParallelInterleaveDataset}


class OpaqueStageError(Exception):
    """A stage that dsource does not know how to rebuild lies downstream of a change."""

    def __init__(self, stage: TfStage) -> None:
        super().__init__(f"dsource cannot rebuild the `{stage.kind}` stage")
        self.stage = stage


def can_rebuild(stage: TfStage) -> bool:
    """Return whether the arguments that the stage has kept describe it fully."""
    module = type(stage.node).__module__
    # The reader behind TFRecordDataset(num_parallel_reads=n) is an older interleave with other arguments.
    if not module.startswith(_STOCK_MODULES) or module.endswith(".readers"):
        return False
    return stage.traits.is_known and bool(stage.inputs) and stage.kind != "dense_to_sparse_batch"


def rebuild(stage: TfStage, inputs: Sequence[tf.data.Dataset], **changes: object) -> tf.data.Dataset:
    """Return the same stage on other inputs, with some arguments changed, such as `num_parallel_calls=8`.

    Its function is traced again only if the input's spec differs. A shuffle keeps its seed, but one without a seed
    draws a new order, also under `reshuffle_each_iteration=False`. A cache starts empty, but keeps its file's name.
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
    if stage.kind == "prefetch" and "buffer_size" not in changes:
        # Older versions of TensorFlow take a number here, and not the tensor that they keep.
        arguments["buffer_size"] = stage.arguments.get("buffer_size", tf.data.AUTOTUNE)
    traced = []
    if inputs[0].element_spec == stage.inputs[0].dataset.element_spec:
        traced = [value for value in arguments.values() if hasattr(value, "_func")]
    arguments = {name: getattr(value, "_func", value) for name, value in arguments.items()}
    with _reusing(traced), _same_seeds(stage, changes):
        rebuilt = build(**arguments)
    if rebuilt.element_spec == original.element_spec:
        rebuilt = with_spec(rebuilt, stage.dataset.element_spec)
    set_site(rebuilt, stage.site)
    return rebuilt


def restarted(stage: TfStage) -> tf.data.Dataset:
    """Return a `Dataset.random` like that of the stage, at its first epoch."""
    with _same_seeds(stage, {}):
        dataset = tf.data.Dataset.random(rerandomize_each_iteration=True)
    set_site(dataset, stage.site)
    return dataset


def with_spec(dataset: tf.data.Dataset, spec: Specs) -> tf.data.Dataset:
    """Return a dataset whose tensors have the meaning that `spec` gives them."""
    if dataset.element_spec == spec:
        return dataset
    return dataset_ops._RestructuredDataset(dataset, spec)


def _input_arguments(stage: TfStage, inputs: Sequence[tf.data.Dataset]) -> dict[str, object]:
    match stage.kind:
        case "zip":
            return {"datasets": nest.pack_sequence_as(stage.node._datasets, list(inputs))}
        case "concatenate":
            return {"input_dataset": inputs[0], "dataset_to_concatenate": inputs[1]}
        case "sample_from_datasets":
            return {"selector_input": inputs[0], "data_inputs": list(inputs[1:])}
        case "with_options":
            return {"input_dataset": inputs[0], "options": tf.data.Options().merge(stage.node._options_attr)}
        case "copy_to_device":
            return {"input_dataset": inputs[0], "source_device": stage.node._source_device_string}
        case "ignore_errors":
            return {"input_dataset": inputs[0], "log_warning": False}
    return {"input_dataset": inputs[0]}


def _reusing(traced: list[structured_function.StructuredFunctionWrapper]) -> contextlib.AbstractContextManager[None]:
    """Keep these graphs. Tracing again would rerun the user's Python, which may draw other constants."""
    trace = structured_function.StructuredFunctionWrapper

    def reuse(function: Callable[..., Element], *args: object, **kwargs: object) -> object:
        for wrapper in traced:
            if wrapper._func is function:
                return wrapper
        return trace(function, *args, **kwargs)

    return patched(structured_function, "StructuredFunctionWrapper", reuse)


def _same_seeds(stage: TfStage, changes: dict[str, object]) -> contextlib.AbstractContextManager[None]:
    """Keep TensorFlow from mixing in the global seed again, which also fails for a seed that is a symbolic tensor."""
    if tf.is_tensor(changes.get("seed")):
        seeds = (changes["seed"], changes["seed"])
    elif stage.traits.is_random and "seed" not in changes:
        seeds = (stage.node._seed, stage.node._seed2)
    else:
        return contextlib.nullcontext()
    return patched(random_seed, "get_seed", lambda _: seeds)
