"""The workers of PyTorch's DataLoader: how many there are, whether they persist, and how far they read ahead."""

import collections
import contextlib
import copy
import functools
import itertools
import multiprocessing
from collections.abc import Iterator
from typing import Any

from dsource import nest
from dsource.elements import is_a, to_numpy
from dsource.nest import Batch, Data, Element
from dsource.pipeline.construction import Caller, Made
from dsource.pipeline.python.batches import Batches
from dsource.profiling.consumers.frameworks import TORCH, started
from dsource.profiling.tuning.changes import REMADE
from dsource.profiling.tuning.loaders import torch_workers
from dsource.profiling.tuning.loaders.knobs import IN_PROCESSES, Knobs, Ladder, Step, Values, call_of, counts_above
from dsource.profiling.tuning.observations import MOST_ELEMENTS
from dsource.profiling.tuning.safety import cures
from dsource.profiling.tuning.safety.draws import Contention
from dsource.profiling.tuning.safety.hazard import Hazard
from dsource.profiling.tuning.safety.inspection import Code, Inspection
from dsource.profiling.tuning.safety.moments import Moment
from dsource.profiling.tuning.source.operations import Anchor, SetArguments
from dsource.usercode import definition_of

_POSITIONAL = ("dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "num_workers")
_SETTINGS = ("num_workers", "persistent_workers", "prefetch_factor", "pin_memory")
_WAITING_WORKERS = (8, 16, 32)
_USUAL_PREFETCH = 2
# What lies between the user's call and a constructor: nothing, Lightning's wrapper, or a library's subclass.
_CONSTRUCTING = (None, "wrapper", "__init__")
_TRAINERS_PREFIX = "dataloader_"
_STILL_REPEATS = "The run would still repeat itself."


class TorchKnobs(Knobs):
    @staticmethod
    def roots_of(data: Data) -> tuple[object, ...]:
        return data.dataset, data.collate_fn

    def code(self) -> Code:
        def read(part: int) -> None:
            torch_workers.read_examples(self.data, self._indices, part)

        def probe(roots: tuple[object, ...], read: Any) -> Any:
            _ = self._indices  # The workers must agree on them.
            return self.reader.run(lambda: torch_workers.probe_in_a_worker(self.data, roots, read))

        return Code(self.roots_of(self.data), read, probe)

    def ladders(self, chosen: Values) -> Iterator[Ladder]:
        workers = chosen.get("num_workers", self.data.num_workers)
        if workers and self._could_persist and not self.keeps_workers(chosen):
            step = self._step(chosen, "Keep the workers between epochs", {"persistent_workers": True})
            yield ("persistent-workers", None), iter([step])
        counts = counts_above(workers, _WAITING_WORKERS) if "num_workers" not in chosen else []
        counts = [count for count in counts if count <= (self.loader.original.num_batches or count)]
        yield ("workers", "many"), (self._workers(chosen, count) for count in counts)
        if not workers:  # It works while the step does.
            yield ("workers", "one"), (self._workers(chosen, count) for count in [1])
        if workers and "prefetch_factor" not in chosen:
            factor = 4 * (self.data.prefetch_factor or _USUAL_PREFETCH)
            step = self._step(chosen, f"Let each worker read {factor} batches ahead", {"prefetch_factor": factor})
            yield ("prefetch", None), iter([step])
        if gpu() and not chosen.get("pin_memory", self.data.pin_memory):
            step = self._step(chosen, "Put the batches in pinned memory, for a faster copy", {"pin_memory": True})
            yield ("pin-memory", None), iter([step])

    def build(self, values: Values) -> Element:
        twin = copy.copy(self.data)
        vars(twin).update(values, _iterator=None)  # A DataLoader refuses to have some of them set.
        if twin.num_workers and twin.prefetch_factor is None:
            twin.prefetch_factor = _USUAL_PREFETCH
        return twin

    def to_read(self, values: Values, *, in_fixed_order: bool) -> Element:
        twin = self.build(values)
        if in_fixed_order and not self._is_stream:
            twin.__dict__["sampler" if twin.batch_sampler is None else "batch_sampler"] = self._indices
        if in_fixed_order:
            twin.generator = None  # Its copies would all give their workers the same seeds.
        if in_fixed_order and twin.num_workers:  # Only a forked worker's calls go through the contention.
            twin.multiprocessing_context = multiprocessing.get_context("fork")
        return twin

    def settle_order(self, given: list[object] | None) -> list[object]:
        if given:
            self._indices = given
        return self._indices

    def as_in_training(self, batches: Batches) -> Batches:
        """Where there is a GPU, each batch is copied to it, which is what pinned memory speeds up."""
        device = gpu()
        if device:
            batches = batches.unconverted()
            batches.convert = lambda batch: to_numpy(_copied_to(device, batch))
        return batches

    def keeps_workers(self, values: Values) -> bool:
        return bool(values.get("persistent_workers", self.data.persistent_workers))

    def present(self) -> set[tuple[str, object]]:
        return {(prefix + name, getattr(self.data, name)) for name in _SETTINGS for prefix in ("", _TRAINERS_PREFIX)}

    @contextlib.contextmanager
    def calls_through(self, running: Contention) -> Iterator[None]:
        from torch.utils.data._utils import fetch

        batches: collections.Counter[object] = collections.Counter()

        def number_of_batch(fetcher: object, _indices: object) -> int:
            batches[fetcher] += 1
            return batches[fetcher]

        with (
            running.around(fetch._MapDatasetFetcher, "fetch", lambda _, indices: indices),
            running.around(fetch._IterableDatasetFetcher, "__init__", lambda *_: 0),
            running.around(fetch._IterableDatasetFetcher, "fetch", number_of_batch),
        ):
            yield

    # What is safe.

    def hazard(self, values: Values) -> Hazard | None:
        hazards = list(filter(None, self._hazards(values)))
        return min(hazards, key=lambda hazard: hazard.only_redraws, default=None)

    def _hazards(self, values: Values) -> Iterator[Hazard | None]:
        count = values.get("num_workers", 0)
        if count:
            yield self._of_more_workers
            yield self._of_sharding if self._is_stream and count > 1 else None
        if count or "prefetch_factor" in values:
            yield self._of_reading_indices_ahead
        if "prefetch_factor" in values:
            yield self.inspection.while_rewritten(Moment.ANY_STEP)
        if values.get("persistent_workers"):
            yield self._of_persisting

    @functools.cached_property
    def _of_more_workers(self) -> Hazard | None:
        inspection = self.inspection
        hazard = inspection.in_processes()
        if hazard or not inspection.findings.drawn:
            return hazard
        code, epochs = self.code(), min(2, self.settings.epochs)
        repeating = self.reader.run(
            lambda: torch_workers.generators_that_repeat(self.data, code.roots, code.read, epochs)
        )
        for path in sorted(repeating) if not inspection.findings.reseeds else ():
            reason = f"The workers would repeat random draws, as each starts `{path}` in the same state."
            line = inspection.reach.line_of(path.rpartition(".")[2])
            return Hazard(reason, line, *cures.generator_for_each_worker(path))
        return self._if_seeded(inspection)

    def _if_seeded(self, inspection: Inspection) -> Hazard | None:
        """Each worker seeds its generators from the loader's, so a seed for either makes the run repeat itself."""
        drawn = inspection.seeded_draws() or (inspection.findings.drawn if self._has_seeded_workers else [])
        for shared in drawn:
            reason = f"The run is seeded, and would get other draws from `{shared.path}`. {_STILL_REPEATS}"
            return Hazard(reason, inspection.line_of(shared), only_redraws=True)
        return None

    @property
    def _has_seeded_workers(self) -> bool:
        return bool(self.data.num_workers) and self._is_seeded

    @property
    def _is_seeded(self) -> bool:
        import torch

        return self.surroundings.watch.may_be_seeded(self.data.generator or torch.default_generator)

    @functools.cached_property
    def _of_sharding(self) -> Hazard | None:
        line = definition_of(type(self.data.dataset).__iter__)
        if "get_worker_info" not in self.inspection.reach.names:
            reason = (
                "The workers would repeat every example, as the IterableDataset does not shard by get_worker_info()."
            )
            return Hazard(reason, line, *cures.shard_for_each_worker())
        if self.inspection.findings.drawn:
            return Hazard("The stream is random, so each worker could take its shard from another order.", line)
        return None

    @functools.cached_property
    def _of_reading_indices_ahead(self) -> Hazard | None:
        """The sampler stays in the script's process, but is asked for each batch sooner."""
        samplers = (self.data.sampler, self.data.batch_sampler)
        if self._is_stream or not any(definition_of(getattr(each, "__iter__", None)) for each in samplers):
            return None
        indices = itertools.chain.from_iterable(itertools.repeat(self._copy_of_sampler(), 1))
        self.reader.run(lambda: next(indices, None))
        inspection = Inspection(Code(samplers, lambda _: next(indices, None)), self.surroundings)
        return inspection.while_changed(Moment.ANY_STEP) or self._if_seeded(inspection)

    @functools.cached_property
    def _of_persisting(self) -> Hazard | None:
        hazard = self.inspection.while_changed(Moment.AFTER) or self.inspection.in_another_order()
        if not hazard and self.inspection.findings.changes:  # It may keep what it has read.
            hazard = self.inspection.while_rewritten(Moment.AFTER)
        if not hazard and hasattr(self.data.dataset, "set_epoch"):
            hazard = Hazard("`set_epoch` would not reach the workers.", definition_of(self.data.dataset.set_epoch))
        if not hazard and self._is_seeded:
            # Starting the workers draws a seed, so without that all later draws differ.
            reason = f"The run is seeded, and would get other draws from its second epoch on. {_STILL_REPEATS}"
            hazard = Hazard(reason, only_redraws=True)
        return hazard

    @functools.cached_property
    def _could_persist(self) -> bool:
        if self.data.persistent_workers:
            return False
        if self.settings.epochs == 1:
            if self.data.num_workers:
                self.note("Persistent workers were not tried, since there is one epoch. Pass --epochs N.")
            return False
        if self.surroundings.repeats_each_epoch(self.callers_of(self.product)):
            self.note(f"The workers were not made persistent. {REMADE}")
            return False
        return True

    @property
    def _is_stream(self) -> bool:
        return is_a(self.data.dataset, "torch", "IterableDataset")

    def _copy_of_sampler(self) -> Any:
        twin = self.loader.copy().original
        return twin.sampler if twin.batch_sampler is None else twin.batch_sampler

    @functools.cached_property
    def _indices(self) -> list[object]:
        return [] if self._is_stream else list(itertools.islice(self._copy_of_sampler(), MOST_ELEMENTS + 1))

    # Where the settings are written.

    @functools.cached_property
    def _typed(self) -> Made | None:
        """The user's own call: of this DataLoader, or of the one that a library such as Accelerate has rebuilt."""
        typed = [made for made in self.made if is_a(made.value, "torch", "DataLoader") and _is_typed(made)]
        same = [made for made in typed if made.value is self.data]
        rebuilt = [made for made in typed if getattr(made.value, "dataset", None) is self.data.dataset]
        return next(iter(same or (rebuilt if len(rebuilt) == 1 else [])), None)

    @functools.cached_property
    def _training_arguments(self) -> Made | None:
        """Those from which Hugging Face's Trainer has built the loader."""
        found = [made for made in self.made if is_a(made.value, "transformers", "TrainingArguments")]
        return found[0] if len(found) == 1 and self._typed is None else None

    @property
    def product(self) -> object:
        return self._typed.value if self._typed else self.data

    def others(self, call: Anchor) -> list[object]:
        if self._training_arguments is None:
            return super().others(call)
        built = [made.value for made in self.made if self.is_like_product(made.value) and not _is_typed(made)]
        by_data_set = {id(getattr(loader, "dataset", None)): loader for loader in built}
        return [loader for key, loader in by_data_set.items() if key != id(self.data.dataset)]

    def others_with(self, name: str) -> list[object]:
        return [
            other for other in super().others_with(name) if getattr(other, "dataset", None) is not self.data.dataset
        ]

    def unseen_others(self, call: Anchor) -> str | None:
        evaluates = any(True for _ in self.surroundings.project.documents(["eval_dataset"]))
        if self._training_arguments and evaluates and not self.others(None):
            return "Trainer gives its evaluation the same settings, and that did not run, so dsource cannot examine it."
        return None

    def _workers(self, chosen: Values, count: int) -> Step:
        values: dict[str, int] = {"num_workers": count}
        if self._could_persist and not self.keeps_workers(chosen) and self._may_persist():
            values["persistent_workers"] = True
        title = f"Load batches in {count} worker processes" if count > 1 else "Load batches in a worker process"
        return self._step(chosen, title, values)

    def _may_persist(self) -> bool:
        try:
            hazard = self._of_persisting
        except Exception:  # The step's own examination reports that.
            return False
        return hazard is None or (hazard.only_redraws and self.settings.reorder)

    def _step(self, chosen: Values, title: str, values: Values) -> Step:
        count = values.get("num_workers", 0)
        return Step(
            plan={**chosen, **values},
            title=title,
            operations=(self._edit(values),),
            caveat=IN_PROCESSES.format(code="The data set's code") if count and not self.data.num_workers else None,
            needs=frozenset({"reorder"} if self._is_stream and count > 1 else ()),
            overlaps_step=count == 1 or "prefetch_factor" in values,
            could_race=bool(count),
        )

    def _edit(self, values: Values) -> SetArguments:
        present = {name: getattr(self.data, name) for name in values}
        made, prefix, instruction = self._typed, "", "Pass to the DataLoader:"
        if self._training_arguments:
            made, prefix, instruction = self._training_arguments, _TRAINERS_PREFIX, "Set in the TrainingArguments:"
        caller: Caller | None = made.callers[0] if made else None
        named = {prefix + name: value for name, value in values.items()}
        return SetArguments(
            call=call_of(caller) if made and _is_typed(made) else None,
            words=self.words(caller, instruction, named),
            values=named,
            positional=() if prefix else _POSITIONAL,
            present={prefix + name: value for name, value in present.items()},
            only_with=None if "pin_memory" in values else f"{prefix}num_workers",
        )


def gpu() -> str | None:
    """Return the device to which PyTorch would copy batches, if pinned memory matters to it."""
    import torch

    # A script may only borrow PyTorch's loader, and train with another framework that needs the GPU's memory.
    if any(framework.accelerators_in_use() for framework in started() if framework is not TORCH):
        return None
    return "cuda" if torch.cuda.is_available() else None


def _copied_to(device: str, batch: Batch) -> Element:
    for leaf in nest.flatten(batch):
        if is_a(leaf, "torch", "Tensor"):
            leaf.to(device)
    return batch


def _is_typed(made: Made) -> bool:
    return made.callers[0].callee in _CONSTRUCTING
