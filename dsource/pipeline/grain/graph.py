"""Reading a Grain data set as stages. Grain has a class for each, and wraps some in others that do no work."""

import dataclasses
import inspect
import math
import multiprocessing.queues
import sys
from typing import TYPE_CHECKING, TypeAlias

from dsource.elements import is_a
from dsource.pipeline.kinds import Yields
from dsource.pipeline.lengths import finite_length
from dsource.pipeline.python.stage import (
    Code,
    PythonFunction,
    PythonStage,
    code_of,
    is_library_object,
    methods_of,
    site_of,
)

if TYPE_CHECKING:
    import grain

Node: TypeAlias = "grain.MapDataset | grain.IterDataset"

# The kind and the name of a stage, by its class's name without MapDataset or IterDataset.
_STAGES = {
    "Source": ("dataset", "source"),
    "Range": ("range", "range"),
    "_Sampler": ("sampler", "sampler"),
    "Map": ("map", "map"),
    "MapWithIndex": ("map", "map_with_index"),
    "RandomMap": ("map", "random_map"),
    "Filter": ("filter", "filter"),
    "FlatMap": ("flat_map", "flat_map"),
    "Batch": ("batch", "batch"),
    "Shuffle": ("permute", "shuffle"),
    "Slice": ("select", "slice"),
    "Reindex": ("select", "slice"),
    "Mixed": ("mix", "mix"),
    "Concatenate": ("concatenate", "concatenate"),
    "Repeat": ("repeat", "repeat"),
    "Limit": ("take", "LimitIterDataset"),
    "Prefetch": ("workers", "to_iter_dataset"),
    "ThreadPrefetch": ("workers", "ThreadPrefetchIterDataset"),
    "ProcessPrefetch": ("workers", "mp_prefetch"),
    "_Operation": ("operation", "operation"),
}
_WRAPPERS = {
    "_WithSeed",
    "WithOptions",
    "_MpContext",
    "_LazyWorkerSlice",
    "_Output",
    "_DataLoaderState",
    "_DataLoaderPipelineMarker",
}
_FUNCTIONS = ("_source", "_sampler", "_map_fn", "_filter_fn", "_batch_fn", "_transform", "operation")
_METHODS = ("__getitem__", "map", "random_map", "np_random_map", "map_with_index", "filter", "flat_map")
# An endless MapDataset has the length sys.maxsize, which batching and slicing divide.
_ENDLESS_FROM = 2**48


def read_dataset(node: Node) -> PythonStage:
    """Return the last stage."""
    stage = _read(node)
    if not is_a(node, "grain", "MapDataset"):
        return stage
    # Iterating a MapDataset calls to_iter_dataset().
    return dataclasses.replace(_read(node.to_iter_dataset(), stage), site=stage.site, arguments={"is_implicit": True})


def _read(node: Node, fed: PythonStage | None = None) -> PythonStage:
    short_name = _short_name(node)
    function = _function_of(node)
    if short_name in _WRAPPERS or _only_unwraps_records(function):
        return _read(node.parents[0])
    shards = getattr(node, "_datasets", None)
    if isinstance(shards, list) and shards and _short_name(shards[0]) == "ProcessPrefetch":
        return _in_processes(_read(shards[0]), len(shards), _iterating_code(node))
    inputs = (fed,) if fed else tuple(map(_read, node.parents))
    kind, name = _STAGES.get(short_name, (type(node).__name__, type(node).__name__))
    if not inputs and short_name not in _STAGES:
        kind = "dataset"
    functions = []
    if function is not None:
        functions.append(PythonFunction.of(function, *_METHODS))
    code = _iterating_code(node) | code_of(function, *methods_of(function, *_METHODS))
    return PythonStage(
        kind=kind,
        name=name,
        dataset=node,
        inputs=inputs,
        functions=tuple(functions),
        code=code,
        arguments=_arguments(node),
        stated_length=_length(node, kind, inputs),
        threads=_threads(node),
        processes=int(short_name == "ProcessPrefetch"),
        site=site_of(node, name),
    )


def _short_name(node: Node) -> str:
    if not is_library_object(node):
        return ""
    name = type(node).__name__
    if name.endswith("MapDataset"):
        return name.removesuffix("MapDataset")
    return name.removesuffix("IterDataset")


def _function_of(node: Node) -> object:
    """Return the user's source, function or transformation in a node."""
    if not is_library_object(node):
        return None
    function = next((vars(node)[name] for name in _FUNCTIONS if name in vars(node)), None)
    # A DataLoader wraps each operation, so that it passes records on.
    if inspect.isfunction(function) and function.__module__.startswith("grain."):
        return inspect.getclosurevars(function).nonlocals.get("transform", function)
    return getattr(function, "values_batch_fn", function)


def _only_unwraps_records(function: object) -> bool:
    return inspect.isfunction(function) and function.__qualname__.startswith("DataLoader._create_dataset")


def _iterating_code(node: Node) -> frozenset[Code]:
    """Return the code that fetches one of a node's elements: its own, or that of the iterator which it makes."""
    if is_a(node, "grain", "MapDataset"):
        return code_of(*methods_of(node, "__getitem__"))
    make = inspect.unwrap(type(node).__iter__)
    named = [make.__globals__.get(name) for name in make.__code__.co_names]
    return code_of(make, *(getattr(each, "__next__", None) for each in named if inspect.isclass(each)))


def _arguments(node: Node) -> dict[str, object]:
    attributes = vars(node)
    short_name = _short_name(node)
    if short_name == "Batch":
        return {"batch_size": attributes["_batch_size"], "drop_remainder": attributes["_drop_remainder"]}
    if short_name == "Limit":
        return {"count": attributes["_count"]}
    if short_name == "Repeat":
        return {"count": attributes["_num_epochs"] or -1}
    if short_name == "Prefetch":
        return {"buffer_size": attributes["_read_options"].prefetch_buffer_size}
    return {}


def _threads(node: Node) -> int:
    options = getattr(node, "_read_options", None)
    if options is None:
        return 1
    return max(1, min(options.num_threads, options.prefetch_buffer_size))


def _length(node: Node, kind: str, inputs: tuple[PythonStage, ...]) -> float | None:
    if not is_a(node, "grain", "MapDataset"):
        return None
    if len(node) >= _ENDLESS_FROM:
        return math.inf
    # A MapDataset keeps its length where elements are dropped, and has None in their places.
    kinds = {kind, *(stage.kind for feeder in inputs for stage in feeder.walk())}
    if kinds & {"filter", "flat_map"}:
        return None
    return len(node)


def _in_processes(one_worker: PythonStage, count: int, code: frozenset[Code]) -> PythonStage:
    """Return the stage of an `mp_prefetch`, which interleaves `count` stages like `one_worker`."""
    worker_loop = getattr(sys.modules[type(one_worker.dataset).__module__], "_put_dataset_elements_in_buffer", None)
    code |= one_worker.code | code_of(worker_loop, vars(multiprocessing.queues.Queue).get("_feed"))
    lengths = [_length_in_worker(one_worker.inputs[0], index, count) for index in range(count)]
    length = None
    if None not in lengths:
        length = sum(filter(None, lengths))
    return dataclasses.replace(one_worker, code=code, processes=count, stated_length=length)


def _length_in_worker(stage: PythonStage, index: int, count: int) -> int | None:
    """Return how many elements one of `count` workers yields. Each makes batches of its own part of the data."""
    if is_a(stage.dataset, "grain", "MapDataset"):
        length = finite_length(stage)
        return length and len(range(index, length, count))
    if stage.traits.yields not in (Yields.AS_MANY, Yields.BATCHES):
        return None
    length = _length_in_worker(stage.inputs[0], index, count)
    if length is None or not stage.traits.batches:
        return length
    if stage.arguments["drop_remainder"]:
        return length // stage.arguments["batch_size"]
    return math.ceil(length / stage.arguments["batch_size"])
