"""Advice on the calls that build many stages at once: the loaders of Keras, TensorFlow, tfds and dsource."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from dsource.pipeline.sites import ARRAYS
from dsource.pipeline.tfdata.stage import TfStage
from dsource.profiling.probes.base import FOR_ARRAYS
from dsource.profiling.probes.tfdata.costs import Cost

_READERS = {"TFRecordDataset", "TextLineDataset", "FixedLengthRecordDataset"}
_TFDS_CALLS = {"load", "as_dataset"}
_WAITING_READS = 32
_READ_BUFFER = 8 * 2**20


@dataclass(frozen=True)
class _Call:
    name: str
    arguments: Mapping[str, object]
    cost: Cost
    may_cache: bool

    def number(self, name: str) -> float:
        """Return a numeric argument, or 0 if it was not given. AUTOTUNE is negative."""
        value = self.arguments.get(name)
        if isinstance(value, int | float):
            return value
        return 0


def may_cache(root: TfStage, node: TfStage) -> bool:
    """Return whether no cache or snapshot follows the stage yet."""
    return not any(stage.traits.stores for stage in (node, *root.downstream(node)))


def advise_on_call(root: TfStage, node: TfStage, cost: Cost, called: str) -> list[str] | None:
    """Return the ideas for a slow loading call, in terms of its arguments. None if `called` is no such call."""
    library = node.site and node.site.library
    call = _Call(called, node.site.arguments if node.site else {}, cost, may_cache(root, node))
    if called in _READERS:
        return list(_for_reader(call))
    if called == "from_generator":
        return list(_for_generator(call))
    if called == "make_csv_dataset":
        return list(_for_csv(call))
    if library == "keras" and called.endswith("_from_directory"):
        return list(_for_directory(call))
    if library == "keras" and called == "timeseries_dataset_from_array":
        return [_for_time_series(call)]
    if library == "tensorflow_datasets" and (called in _TFDS_CALLS or cost.cause == "overhead"):
        return list(_for_tfds(call))
    if called == ARRAYS:
        return list(FOR_ARRAYS)
    if library == "dsource":
        return list(_for_ready_made_source(call))
    if node.kind == "data_service":
        return ["The stages run on the service's workers. Add workers, or profile without the service to see them."]
    return None


def _parallel_reads(call: _Call) -> Iterator[str]:
    reads = call.number("num_parallel_reads")
    if call.cost.cause == "io" and reads < _WAITING_READS:
        yield f"If there are several files, pass num_parallel_reads={_WAITING_READS} to {call.name}."
    elif reads in (0, 1):
        yield f"If there are several files, pass num_parallel_reads=tf.data.AUTOTUNE to {call.name}."


def _for_reader(call: _Call) -> Iterator[str]:
    yield from _parallel_reads(call)
    if call.arguments.get("compression_type") and call.cost.cause == "cpu":
        yield "Write the files without compression, which takes most of the time to read them."
    if call.cost.cause == "io" and call.number("buffer_size") < _READ_BUFFER:
        yield f"Pass buffer_size=8 * 2**20 to {call.name}."
    if call.may_cache:
        yield "Add .cache() after it, if the records fit in memory."


def _for_generator(call: _Call) -> Iterator[str]:
    if call.cost.cause == "io":
        yield (
            "A generator waits for one element at a time. Yield only keys, and fetch in a map with "
            "num_parallel_calls=32."
        )
    elif call.cost.elements >= 4:
        yield f"Each of a batch's {call.cost.elements:.0f} elements crosses from Python alone. Yield whole batches."
    yield "If the data is already in arrays, use from_tensor_slices, which runs no Python."
    if call.may_cache:
        yield "If it yields the same elements every epoch, add .cache() after it."


def _for_csv(call: _Call) -> Iterator[str]:
    yield (
        "make_csv_dataset parses every row in each epoch. If the table fits in memory, read it once: "
        "`tf.data.Dataset.from_tensor_slices(dict(pandas.read_csv(path)))`, then shuffle and batch that."
    )
    if "select_columns" not in call.arguments:
        yield "Pass select_columns=[...] with the columns that the model reads, so that the others are not parsed."
    yield from _parallel_reads(call)


def _for_directory(call: _Call) -> Iterator[str]:
    if call.may_cache:
        changes = []
        if call.arguments.get("shuffle", True):
            changes.append("shuffle=False")
        size = call.arguments.get("batch_size")
        if size:
            changes.append("batch_size=None")
        how = "Add .cache() straight after it."
        if changes:
            how = f"Pass {' and '.join(changes)}, then add .cache().shuffle(10_000)"
            how += f".batch({size})." if size else "."
        yield f"{call.name} reads and decodes every file each epoch. {how}"
    if call.name.startswith("image"):
        yield "Save the images once at about image_size: large files are decoded in full before they are shrunk."
    elif call.name.startswith("audio") and call.arguments.get("sampling_rate"):
        yield "Resample the files once and save them, and leave out sampling_rate."


def _for_time_series(call: _Call) -> str:
    length, rate = int(call.number("sequence_length")), int(call.number("sampling_rate")) or 1
    stride, size = int(call.number("sequence_stride")) or 1, int(call.number("batch_size")) or 128
    span = (length - 1) * rate + 1
    shuffle = ".shuffle(len(data))" * bool(call.arguments.get("shuffle"))
    return (
        f"{call.name} cuts windows one by one. Gather a whole batch at once: `tf.data.Dataset.range(0, len(data) - "
        f"{span - 1}, {stride}){shuffle}.batch({size}).map(lambda i: (tf.gather(data, i[:, None] + tf.range(0, "
        f'{span}, {rate}, "int64")), tf.gather(targets, i)))`.'
    )


def _for_tfds(call: _Call) -> Iterator[str]:
    if call.cost.cause == "overhead" and "batch_size" not in call.arguments:
        yield f"{call.name} hands on small examples one by one. Pass batch_size to it, or .batch() before any map."
    if call.cost.cause == "io" and call.number("read_config.interleave_cycle_length") < _WAITING_READS:
        yield (
            "Pass read_config=tfds.ReadConfig(interleave_cycle_length=32, num_parallel_calls_for_interleave_files=32)."
        )
    if "decoders" not in call.arguments:
        if any(part.name.startswith("Decode") for part in call.cost.parts):
            yield (
                f"Pass decoders={{'image': tfds.decode.SkipDecoding()}} to {call.name}, and decode after any filter "
                "or shuffle."
            )
        yield "Pass decoders=tfds.decode.PartialDecoding({...}) with the features that are used, to skip the others."
    if call.may_cache:
        yield "Add .cache() after it, if the examples fit in memory."


def _for_ready_made_source(call: _Call) -> Iterator[str]:
    if any(part.name.startswith("Decode") for part in call.cost.parts) or call.name == "ImageFolderSource":
        yield "Images are decoded in full before they are resized. Save them once at about image_size."
    elif call.cost.cause == "io":
        yield f"{call.name} waits for its files. Copy them to a local disk."
    if call.may_cache:
        yield (
            f"Raise batch_size, or cache the examples: {call.name}(...).get_inputs(mode).cache().shuffle(n).batch(b)."
        )
