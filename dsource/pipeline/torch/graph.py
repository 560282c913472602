"""Reading a DataLoader as stages: data sets and their transforms, the sampler, collating, and the workers."""

import contextlib
import dataclasses
import multiprocessing.queues
from collections.abc import Iterator, Sized
from typing import TYPE_CHECKING

from dsource.elements import is_a
from dsource.pipeline.construction import constructed_at
from dsource.pipeline.python.stage import PythonFunction, PythonStage, code_of, is_library_object, methods_of, site_of
from dsource.usercode import Line

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

_READING = ("__getitem__", "__getitems__", "__iter__", "__next__")
_TRANSFORMS = ("transform", "target_transform", "transforms", "augmentation", "augment")
# Where torchvision's second API and Albumentations do a transform's own work.
_TRANSFORMING = ("transform", "_transform", "make_params", "apply")
_DEEPEST = 10


def read_data_loader(loader: "DataLoader", batches: int | None) -> PythonStage:
    """Return the last stage. `batches` is the loader's length, if it has one."""
    from torch.utils.data import IterableDataset
    from torch.utils.data._utils import fetch

    line = constructed_at(loader)
    stage = _data_set(loader.dataset, line)
    # A list or an array that serves as the data set has no code of its own.
    first = stage.trunk()[0]
    if stage is first:
        fetching = code_of(fetch._MapDatasetFetcher.fetch, fetch._IterableDatasetFetcher.fetch)
        stage = dataclasses.replace(stage, code=stage.code | fetching)
    if not isinstance(loader.dataset, IterableDataset):
        stage = _sampler(loader, stage, line)
    stage = _collating(loader, stage, batches)
    if loader.num_workers:
        stage = _workers(loader, stage)
    return stage


def _data_set(dataset: object, outer_line: Line | None, depth: int = 0) -> PythonStage:
    """Return the stage of a data set, fed by those that it wraps and followed by its transforms."""
    function = PythonFunction.of(dataset, *_READING)
    site = site_of(dataset, function.name, function.defined_at or outer_line)
    line = constructed_at(dataset) or outer_line
    kind, wrapped = "dataset", list[object]()
    if depth < _DEEPEST:
        kind, wrapped = _wrapped_by(dataset)
    name, functions = "Dataset", [function]
    if is_library_object(dataset):
        name, functions = function.name, []
    elif is_a(dataset, "torch", "IterableDataset"):
        name = "IterableDataset"
    stage = PythonStage(
        kind=kind,
        name=name,
        dataset=dataset,
        inputs=tuple(_data_set(each, line, depth + 1) for each in wrapped),
        functions=tuple(functions),
        code=code_of(*methods_of(dataset, *_READING)),
        stated_length=_length(dataset),
        site=site,
    )
    for transform, made_at in _transforms_of(dataset, line):
        function = PythonFunction.of(transform, "forward")
        stage = PythonStage(
            kind="map",
            name="transform",
            dataset=dataset,
            inputs=(stage,),
            functions=(function,),
            code=code_of(transform, *methods_of(transform, *_TRANSFORMING)),
            site=site_of(transform, "transform", function.defined_at or made_at),
        )
    return stage


def _wrapped_by(dataset: object) -> tuple[str, list[object]]:
    """Return the data set's kind, and the data sets that it reads."""
    attributes = getattr(dataset, "__dict__", {})
    if is_a(dataset, "torch", "Subset"):
        return "select", [attributes["dataset"]]
    if is_a(dataset, "torch", "ConcatDataset", "ChainDataset") and isinstance(attributes["datasets"], list | tuple):
        # Data sets of one class look the same on a stack, so the first stands for all.
        by_class = {type(each): each for each in reversed(attributes["datasets"])}
        return "select", list(reversed(by_class.values()))
    wrapped = [value for value in attributes.values() if is_a(value, "torch", "Dataset")]
    if wrapped:
        return "select", wrapped
    return "dataset", []


def _transforms_of(dataset: object, line: Line | None) -> Iterator[tuple[object, Line | None]]:
    """Yield each single transform of a data set, and the nearest line that made it or something that holds it."""
    attributes = getattr(dataset, "__dict__", {})
    for name in _TRANSFORMS:
        transform = attributes.get(name)
        # torchvision keeps `transform` and `target_transform` a second time in this one.
        if callable(transform) and not is_a(transform, "torchvision", "StandardTransform"):
            yield from _steps(transform, line)


def _steps(transform: object, line: Line | None) -> Iterator[tuple[object, Line | None]]:
    line = constructed_at(transform) or line
    steps = None
    if type(transform).__name__ == "Compose":
        steps = getattr(transform, "transforms", None)
    elif is_a(transform, "torch", "Sequential"):
        steps = list(vars(transform)["_modules"].values())
    if not isinstance(steps, list | tuple):
        yield transform, line
        return
    for step in steps:
        yield from _steps(step, line)


def _sampler(loader: "DataLoader", fed: PythonStage, line: Line | None) -> PythonStage:
    sampler: object = loader.sampler
    length = _length(sampler)
    if loader.batch_sampler is not None and loader.batch_size is None:  # The user gave a batch sampler.
        sampler, length = loader.batch_sampler, None
    function = PythonFunction.of(sampler, "__iter__")
    samplers = (loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None))
    return PythonStage(
        kind="sampler",
        name="sampler",
        dataset=sampler,
        inputs=(fed,),
        functions=(function,),
        code=code_of(*(getattr(type(each), "__iter__", None) for each in samplers)),
        stated_length=length,
        site=site_of(sampler, "sampler", function.defined_at or line),
    )


def _collating(loader: "DataLoader", fed: PythonStage, batches: int | None) -> PythonStage:
    arguments = {}
    if loader.batch_size is not None:
        arguments = {"batch_size": loader.batch_size, "drop_remainder": loader.drop_last}
    function = PythonFunction.of(loader.collate_fn)
    return PythonStage(
        kind="map" if loader.batch_sampler is None else "batch",
        name="collate_fn",
        dataset=loader,
        inputs=(fed,),
        functions=(function,),
        code=code_of(loader.collate_fn),
        arguments=arguments,
        stated_length=batches,
        site=site_of(loader, "DataLoader", function.defined_at or fed.trunk()[0].line),
    )


def _workers(loader: "DataLoader", fed: PythonStage) -> PythonStage:
    from torch.utils.data import _utils, dataloader

    iterator = dataloader._MultiProcessingDataLoaderIter
    handing_over = (
        _utils.worker._worker_loop,
        _utils.pin_memory._pin_memory_loop,
        vars(multiprocessing.queues.Queue).get("_feed"),
        iterator.__init__,
        iterator._next_data,
    )
    return PythonStage(
        kind="workers",
        name="workers",
        dataset=loader,
        inputs=(fed,),
        code=code_of(*handing_over),
        processes=loader.num_workers,
        site=fed.site,
    )


def _length(value: object) -> int | None:
    # An IterableDataset's length is a guess, since its workers may each read all of it.
    if isinstance(value, Sized) and not is_a(value, "torch", "IterableDataset"):
        with contextlib.suppress(TypeError, NotImplementedError):
            return len(value)
    return None
