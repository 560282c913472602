"""What to do about a slow tf.data stage, most promising first."""

from collections.abc import Iterator

from dsource.machine import usable_cores
from dsource.pipeline.kinds import Yields
from dsource.pipeline.randomness import is_random
from dsource.pipeline.tfdata.stage import TfStage
from dsource.profiling.probes.tfdata.costs import Cost

_READERS = {"TFRecordDataset", "TextLineDataset", "FixedLengthRecordDataset"}
_TFDS_CALLS = {"load", "as_dataset"}


def advise(root: TfStage, node: TfStage, cost: Cost, *, called: str) -> tuple[str, ...]:
    """Return up to three ideas for the slow `node`, which the user's call of `called` built."""
    by_cause = {"cpu": _for_cpu, "io": _for_io, "gil": _for_gil, "overhead": _for_overhead}
    ideas = tuple(_for_library(node, cost, called)) or tuple(by_cause[cost.cause](root, node, cost))
    return ideas[:3]


def _for_library(node: TfStage, cost: Cost, called: str) -> Iterator[str]:
    library = node.site and node.site.library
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


def _for_generator(cost: Cost) -> Iterator[str]:
    if cost.cause == "io":
        yield (
            "A generator waits for one element at a time. Yield only keys, and fetch in a map with "
            "num_parallel_calls=32."
        )
    elif cost.elements >= 4:
        yield f"Each of a batch's {cost.elements:.0f} elements crosses from Python alone. Yield whole batches."
    yield "If the data is already in arrays, use from_tensor_slices, which runs no Python."
    yield "If it yields the same elements every epoch, add .cache() after it."


def _for_cpu(root: TfStage, node: TfStage, cost: Cost) -> Iterator[str]:
    if any(part.kind == "layer" and part.share > 0.2 for part in cost.parts):
        yield "Move these Keras layers into the model, where they run on the accelerator."
    elif node.kind in ("map", "interleave", "batch") and cost.parallelism == 1 < usable_cores():
        yield f"Pass num_parallel_calls=tf.data.AUTOTUNE to this {node.kind}: it runs one call at a time."
    elif node.kind == "filter":
        yield "A filter runs one call at a time. Compute its test in a parallel map, and filter on the result."
    elif cost.parallelism == 1 and any(stage.kind == "flat_map" and stage.inner for stage in root.path_to(node)):
        yield "Replace flat_map with interleave(..., num_parallel_calls=tf.data.AUTOTUNE), if the order may change."
    if node.kind == "map" and any(stage.kind == "filter" for stage in root.downstream(node)):
        yield "A later filter drops some of this work. If it does not need the result, move it ahead of this map."
    if not any(is_random(stage) for stage in node.walk() if stage.kind != "shuffle"):
        order = ", and shuffle after that" if any(node.data_stages("shuffle")) else ""
        yield f"It repeats the same work each epoch. Add .cache() where its result is smallest{order}."
    if any(part.name.startswith("Decode") and part.name != "DecodeRaw" and part.share > 0.4 for part in cost.parts):
        yield "Decode less: store smaller images, or use decode_jpeg(ratio=2, 4 or 8) or decode_and_crop_jpeg."
    if cost.elements >= 4 and node.kind == "map" and cost.own_ms / cost.elements < 0.2:
        yield from _for_overhead(root, node, cost)
    yield "Give the pipeline more cores, or move it to other machines with the tf.data service."


def _for_io(root: TfStage, node: TfStage, cost: Cost) -> Iterator[str]:
    calls = max(32, 4 * cost.overlap)
    if node.kind == "map":
        yield (
            f"It waits, with only {cost.overlap} call{'s' * (cost.overlap > 1)} in flight. Pass "
            f"num_parallel_calls={calls}, and set "
            f"tf.data.Options().threading.private_threadpool_size = {calls + usable_cores()}."
        )
    elif node.kind in ("interleave", "flat_map"):
        yield f"It waits to open each input. Use interleave(..., cycle_length={calls}, num_parallel_calls={calls})."
    elif node not in root.walk():
        yield (
            f"It waits. Read several inputs at once: interleave(..., cycle_length={calls}, num_parallel_calls={calls})."
        )
    else:
        yield "It waits. Split the data into shards, and read several at once with a parallel interleave."
    yield "Add .cache() or .cache(file) after it, so that only the first epoch waits."


def _for_gil(root: TfStage, node: TfStage, cost: Cost) -> Iterator[str]:
    yield "Python runs one call at a time, whatever num_parallel_calls says. Rewrite the function with TensorFlow ops."
    yield "Or call it once per batch, with NumPy operations, or numba's nogil=True, in place of Python loops."
    yield "If it gives the same result every epoch, add .cache() after it."


def _for_overhead(root: TfStage, node: TfStage, cost: Cost) -> Iterator[str]:
    is_batched_later = any(stage.traits.yields in (Yields.BATCHES, Yields.GROUPS) for stage in root.downstream(node))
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
