"""What to do about a choke point, most promising first."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from dsource.machine import usable_cores
from dsource.profiling.reports.profile import Cause

if TYPE_CHECKING:
    from dsource.pipeline.tfdata.stage import Stage
    from dsource.profiling.probes.costs import Cost

_MOST = 3
_READERS = {"TFRecordDataset", "TextLineDataset", "FixedLengthRecordDataset"}
_TFDS_CALLS = {"load", "as_dataset"}
_BATCHING = {"batch", "padded_batch", "group_by_window"}


def advise(root: "Stage", node: "Stage", cost: "Cost", *, called: str) -> tuple[str, ...]:
    """`node` is the slow tf.data node, which the user's call of `called` built."""
    ideas = [*_for_library(node, cost, called)] or [*_BY_CAUSE[cost.cause](root, node, cost)]
    return tuple(ideas[:_MOST])


def advise_python(kind: str, cause: Cause, workers: int, *, in_processes: bool) -> tuple[str, ...]:
    more = max(4 * workers, 8) if cause == "io" else usable_cores()
    ideas = []
    if kind == "DataLoader" and more > workers:
        ideas.append(f"Pass num_workers={more} and persistent_workers=True to the DataLoader.")
    elif kind == "PyDataset" and (more > workers or (cause == "gil" and not in_processes)):
        processes = " and use_multiprocessing=True" if cause == "gil" else ""
        ideas.append(f"Pass workers={max(more, workers)}{processes} to PyDataset.__init__.")
    elif kind not in ("DataLoader", "PyDataset"):
        processes = ", use_multiprocessing=True" if cause == "gil" else ""
        ideas.append(
            f"One iterator makes one batch at a time. Make it a keras.utils.PyDataset(workers={more}{processes})."
        )
    if cause == "gil":
        ideas.append("Replace the Python loop on the hottest line with NumPy operations on the whole batch.")
    return (*ideas, "If the work gives the same result every epoch, do it once and save the result.")


def advise_copy(*, has_floats: bool, backend: str | None) -> tuple[str, ...]:
    prefetch = {
        "tensorflow": 'End the pipeline with .apply(tf.data.experimental.prefetch_to_device("/gpu:0")).',
        "torch": "Prefetch to the device: pin the batches (pin_memory=True) and copy them with non_blocking=True.",
    }.get(backend or "", "Prefetch to the device: call jax.device_put on batches a few steps ahead, in a thread.")
    narrow = "Send images as uint8 and cast them in the model (keras.layers.Rescaling): a quarter of the bytes."
    return (narrow, prefetch) if has_floats else (prefetch,)


def advise_overlap(*, competes: bool, is_tf_data: bool) -> tuple[str, ...]:
    """For a pipeline that is fast enough by itself, and still holds the step up."""
    if competes:
        return ("The pipeline and the model share the cores, so only less work helps, not more parallelism.",)
    if is_tf_data:
        return (
            "The pipeline alone is fast enough, but not always ahead of the step. End it with a larger .prefetch().",
        )
    return ("The data alone is fast enough, but is made only when the step asks. Make it in the background.",)


def _for_library(node: "Stage", cost: "Cost", called: str) -> Iterator[str]:
    library = node.site.library if node.site else None
    if library == "tensorflow_datasets" and cost.cause == "overhead":
        yield f"{called} hands on small examples one by one. Pass batch_size to it, or .batch() before any map."
    elif called in _READERS:
        yield f"Pass num_parallel_reads={32 if cost.cause == 'io' else 'tf.data.AUTOTUNE'} to {called}."
        yield "Pass a larger buffer_size, such as 8 * 2**20, or add .cache() if the records fit in memory."
    elif called == "from_generator":
        yield from _for_generator(cost)
    elif library == "keras" and called.endswith("_from_directory"):
        yield (
            f"{called} reads and decodes every file each epoch. Pass shuffle=False and batch_size=None, then add "
            ".cache().shuffle(n).batch(b)."
        )
        if called.startswith("image"):
            yield "Save the images once at about image_size: large files are decoded in full before they are shrunk."
    elif library == "tensorflow_datasets" and called in _TFDS_CALLS:
        if cost.cause == "io":
            yield (
                "Pass read_config=tfds.ReadConfig(interleave_cycle_length=32, "
                "num_parallel_calls_for_interleave_files=32)."
            )
        yield (
            f"Pass decoders={{'image': tfds.decode.SkipDecoding()}} to {called}, and decode after any filter or "
            "shuffle."
        )
        yield "Pass decoders=tfds.decode.PartialDecoding(...) to skip unused features, or add .cache() after it."
    elif library == "dsource":
        if any(part.name.startswith("Decode") for part in cost.parts) or called == "ImageFolderSource":
            yield "Images are decoded in full before they are resized. Save them once at about image_size."
        elif cost.cause == "io":
            yield f"{called} waits for its files. Copy them to a local disk."
        yield f"Raise batch_size, or cache the examples: {called}(...).get_inputs(mode).cache().shuffle(n).batch(b)."
    elif node.kind == "data_service":
        yield "The stages run on the service's workers. Add workers, or profile without the service to see the stages."


def _for_generator(cost: "Cost") -> Iterator[str]:
    if cost.cause == "io":
        yield (
            "A generator waits for one element at a time. Yield only keys, and fetch in a map with "
            "num_parallel_calls=32."
        )
    elif cost.elements >= 4:
        yield f"Each of a batch's {cost.elements:.0f} elements crosses from Python alone. Yield whole batches."
    yield "If the data is already in arrays, use from_tensor_slices, which runs no Python."
    yield "If it yields the same elements every epoch, add .cache() after it."


def _for_cpu(root: "Stage", node: "Stage", cost: "Cost") -> Iterator[str]:
    from dsource.profiling.tfdata.randomness import is_random

    downstream = [stage.kind for stage in reversed(root.path_to(node)[:-1])]
    if any(part.kind == "layer" and part.share > 0.2 for part in cost.parts):
        yield "Move these Keras layers into the model, where they run on the accelerator."
    elif node.kind in ("map", "interleave", "batch") and cost.parallelism == 1 < usable_cores():
        yield f"Pass num_parallel_calls=tf.data.AUTOTUNE to this {node.kind}: it runs one call at a time."
    elif node.kind == "filter":
        yield "A filter runs one call at a time. Compute its test in a parallel map, and filter on the result."
    elif cost.parallelism == 1 and any(stage.kind == "flat_map" and stage.inner for stage in root.path_to(node)):
        yield "Replace flat_map with interleave(..., num_parallel_calls=tf.data.AUTOTUNE), if the order may change."
    if node.kind == "map" and "filter" in downstream:
        yield "A later filter drops some of this work. If it does not need the result, move it ahead of this map."
    if not any(map(is_random, [stage for stage in node.walk() if stage.kind != "shuffle"])):
        order = ", and shuffle after that" if any(stage.kind == "shuffle" for stage in node.walk()) else ""
        yield f"It repeats the same work each epoch. Add .cache() where its result is smallest{order}."
    if any(part.name.startswith("Decode") and part.name != "DecodeRaw" and part.share > 0.4 for part in cost.parts):
        yield "Decode less: store smaller images, or use decode_jpeg(ratio=2, 4 or 8) or decode_and_crop_jpeg."
    if cost.elements >= 4 and node.kind == "map" and cost.own_ms / cost.elements < 0.2:
        yield from _for_overhead(root, node, cost)
    yield "Give the pipeline more cores, or move it to other machines with the tf.data service."


def _for_io(root: "Stage", node: "Stage", cost: "Cost") -> Iterator[str]:
    calls = max(32, 4 * cost.overlap)
    outer = next(
        (stage for stage in reversed(root.path_to(node)[:-1]) if stage.inner and stage.inner.path_to(node)), None
    )
    if node.kind == "map":
        yield (
            f"It waits, with only {cost.overlap} call{'s' * (cost.overlap > 1)} in flight. Pass "
            f"num_parallel_calls={calls}, "
            f"and set tf.data.Options().threading.private_threadpool_size = {calls + usable_cores()}."
        )
    elif node.kind in ("interleave", "flat_map"):
        yield f"It waits to open each input. Use interleave(..., cycle_length={calls}, num_parallel_calls={calls})."
    elif outer:
        yield (
            f"It waits. Read several inputs at once: interleave(..., cycle_length={calls}, num_parallel_calls={calls})."
        )
    else:
        yield "It waits. Split the data into shards, and read several at once with a parallel interleave."
    yield "Add .cache() or .cache(file) after it, so that only the first epoch waits."


def _for_gil(root: "Stage", node: "Stage", cost: "Cost") -> Iterator[str]:
    yield "Python runs one call at a time, whatever num_parallel_calls says. Rewrite the function with TensorFlow ops."
    yield "Or call it once per batch, with NumPy operations, or numba's nogil=True, in place of Python loops."
    yield "If it gives the same result every epoch, add .cache() after it."


def _for_overhead(root: "Stage", node: "Stage", cost: "Cost") -> Iterator[str]:
    is_batched_later = any(stage.kind in _BATCHING for stage in root.path_to(node)[:-1])
    if node.kind == "map" and is_batched_later:
        parse = " (tf.io.parse_example takes batches)" if any("Parse" in part.name for part in cost.parts) else ""
        yield (
            f"It is called {cost.elements:.0f} times a batch for little work. Batch first, then map whole "
            f"batches{parse}."
        )
    elif cost.elements >= 4:
        yield (
            "It handles tiny elements one by one. Batch earlier: for arrays, batch indices and map tf.gather over them."
        )
    else:
        yield "Each batch is little work, so the cost is in handing it on. Use larger batches."


_BY_CAUSE = {"cpu": _for_cpu, "io": _for_io, "gil": _for_gil, "overhead": _for_overhead}
