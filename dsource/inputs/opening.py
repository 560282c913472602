"""`open_inputs`, and all that can be asked of the data that it opens."""

import contextlib
import contextvars
import functools
import itertools
import math
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from dsource import dummy, elements, nest
from dsource.errors import DsourceError, MissingModeError, NoRandomAccessError
from dsource.explain import quote_line
from dsource.gpu_memory import keep_tensorflow_off_gpus
from dsource.infer import could_be_batch, infer_spec, looks_batched, with_batch_size
from dsource.inputs.arrays import DEFAULT_BATCH_SIZE, fit_batch_size
from dsource.inputs.indexed import checked_batch_size
from dsource.inputs.sources import (
    BareData,
    Delegate,
    Source,
    as_source,
    declared_spec,
    own_method,
)
from dsource.modes import Mode
from dsource.nest import Element, Specs
from dsource.pipeline import lengths
from dsource.pipeline.grain.loader import GrainLoader
from dsource.pipeline.loader import Loader, Workspace
from dsource.pipeline.python.batches import as_batches
from dsource.pipeline.python.loader import PythonLoader
from dsource.pipeline.python.py_dataset import PyDatasetLoader
from dsource.pipeline.stage import Stage
from dsource.pipeline.tfdata.guard import guarded
from dsource.pipeline.tfdata.hooks import undistributed, watch_call_sites
from dsource.pipeline.torch.loader import TorchLoader
from dsource.reading import OutOfTimeError, supervised
from dsource.usercode import Line, definition_of

T = TypeVar("T")

_EXAMPLES_FOR_A_DUMMY = 8


@dataclass
class _Visit:
    """What the outermost `open_inputs` block shares with those inside it."""

    workspace: Workspace
    timeout: float
    loaders: list[Loader] = field(default_factory=list)


_visit: contextvars.ContextVar[_Visit | None] = contextvars.ContextVar("visit", default=None)


@contextlib.contextmanager
def open_inputs(
    data: object,
    mode: Mode | str = Mode.TRAIN,
    batch_size: int | None = None,
    *,
    batched: bool = False,
    timeout: float | None = None,
) -> Iterator["Inputs"]:
    """Open one mode of any data for looking at. After the block, its files and its state are as they were.

    A block inside another shares that one's copies and, by default, its timeout. So two modes that are built on one
    shuffle still agree on its order.

    Args:
        data: A source, a data set, arrays, or a function that returns one of those.
        batch_size: What to ask a source for. None asks for single examples. A bare data set keeps its own batches.
        batched: With no `batch_size`, ask a source for batches of the default size.
        timeout: The longest that `Inputs.run` waits for one element. By default there is no limit.
    """
    mode, batch_size = Mode(mode), checked_batch_size(batch_size)
    with contextlib.ExitStack() as stack:
        visit = _visit.get() or stack.enter_context(_visiting(timeout or math.inf))
        yield Inputs(data, mode, batch_size, batched=batched, timeout=timeout or visit.timeout, visit=visit)


@contextlib.contextmanager
def _visiting(timeout: float) -> Iterator[_Visit]:
    keep_tensorflow_off_gpus()
    with tempfile.TemporaryDirectory(prefix="dsource-", ignore_cleanup_errors=True) as folder:
        visit = _Visit(Workspace(Path(folder)), timeout)
        token = _visit.set(visit)
        try:
            with guarded(visit.workspace):
                yield visit
        finally:
            _visit.reset(token)
            for loader in reversed(visit.loaders):
                loader.restore()


class Inputs:
    """One mode of the user's data. It is built on first use, and whatever reads it belongs inside `run`.

    Attributes:
        source: What holds this mode: the user's DataSource, or a thin one around bare data.
        source_mode: What that source calls it. Bare validation data is its own source's train mode.
        batch_size: What the source is asked for.
        is_batched_by_fit: Whether the data is the arrays of a call to `fit`, which Keras batches itself.
    """

    def __init__(
        self, data: object, mode: Mode, batch_size: int | None, *, batched: bool, timeout: float, visit: _Visit
    ) -> None:
        self.mode, self.timeout, self._visit = mode, timeout, visit
        self._builders = []
        with watch_call_sites():
            source = as_source(data)
            while isinstance(source, Delegate):
                self._builders.append(getattr(source, "function", None))
                source, mode = source.choose(mode, batch_size)
        self.source: Source = source
        self.source_mode = mode
        self.is_batched_by_fit = fit_batch_size(source) is not None
        self.is_bare = isinstance(source, BareData) or self.is_batched_by_fit
        if batched and not self.is_bare:
            batch_size = batch_size or DEFAULT_BATCH_SIZE
        self.batch_size = batch_size

    # The pipeline.

    @functools.cached_property
    def loader(self) -> Loader:
        """The pipeline behind its library's frontend. A mode that the source lacks raises MissingModeError here."""
        build = functools.partial(self.source.get_inputs, self.source_mode, self.batch_size)
        with watch_call_sites():
            data = undistributed(build())
        if data is None and self.mode is not Mode.TRAIN:
            raise MissingModeError(f"get_inputs returned None for the {self.mode} mode.")
        if elements.is_tf_dataset(data):
            loader = _open_tf_dataset(data, self._visit.workspace)
        else:
            batches = as_batches(data, shuffle=self.mode is Mode.TRAIN, make_again=build)
            loader = frontend_for(batches.original)(batches, self._visit.workspace)
        self._visit.loaders.append(loader)
        return loader

    @property
    def root(self) -> Stage:
        return self.loader.root

    @functools.cached_property
    def batches(self) -> Iterable[Element]:
        """A copy that is harmless to read, and can be iterated once for each epoch."""
        return self.loader.copy()

    def read_in_place(self, batches: Iterable[Element]) -> None:
        """Make `batches` a pass of real training, in place of a copy. What reading it changes then stays changed."""
        self.batches = batches
        self._visit.loaders.remove(self.loader)

    @property
    def defined_at(self) -> Line | None:
        """The line where the user's code for this data starts, for a fault that belongs to no stage."""
        line = definition_of(self.source.get_inputs)
        if line is None and isinstance(self.loader, PythonLoader) and self.root.site:
            line = Line(self.root.site.file, self.root.site.line)
        return line or definition_of(*self._builders)

    # Reading.

    def run(self, work: Callable[[], T], *, deadline: float = math.inf) -> T:
        """Return `work()`, which reads this data and calls `pulse` for each element, under the one reader's limits."""
        loader = self.loader
        if self.timeout == deadline == math.inf and not loader.blocks_interrupts:
            return work()  # With nothing to watch for, objects that are tied to this thread keep working.
        return supervised(work, timeout=self.timeout, deadline=deadline, diagnose=self._diagnose_stall)

    def _diagnose_stall(self) -> str:
        diagnosis = self.loader.diagnose_stall()
        line = self.defined_at
        if "\n" in diagnosis or line is None:
            return diagnosis
        return f"{diagnosis} The data is defined at\n{quote_line(*line)}".strip()

    @contextlib.contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Turn what the pipeline raises inside the block into a short DsourceError that has the user's line."""
        loader = self.loader
        try:
            yield
        except (DsourceError, OutOfTimeError):
            raise
        except Exception as error:
            raise loader.explain(error) from error

    def peek(self, count: int = 1) -> list[Element]:
        """Return the first elements, as NumPy. An empty data set is an error."""
        return self.run(lambda: elements.peek(self.batches, count))

    def first_examples(self, count: int) -> list[Element]:
        """Return the first examples, as NumPy. Only the batches that hold them are read."""

        def read() -> list[Element]:
            found = elements.first_elements(self.batches, count)
            if is_batched:
                found = itertools.chain.from_iterable(map(elements.examples_in, found))
            return list(itertools.islice(found, count))

        is_batched = self.is_batched
        examples = self.run(read)
        if not examples:
            raise elements.empty_error()
        return examples

    def get_examples(self, indices: Sequence[int]) -> Element:
        """Return the batch of the examples at `indices`. Raises NoRandomAccessError if the source cannot."""
        get_examples = getattr(self.source, "get_examples", None)
        if get_examples is None:
            raise NoRandomAccessError(
                "A bare data set cannot fetch examples by index. Use arrays, or a DataSource that has get_examples "
                "and get_epoch_length."
            )
        return get_examples(self.source_mode, indices)

    def has_random_access(self) -> bool:
        try:
            self.get_examples([0])
        except NoRandomAccessError:
            return False
        return True

    # What the elements are like.

    @functools.cached_property
    def is_batched(self) -> bool:
        """Whether the elements are batches: by what the source was asked for, by the graph, or else by their shapes."""
        if self.is_batched_by_fit:
            return True
        if getattr(self.source, "_follows_batch_size", False):
            return self.batch_size is not None
        stated = self.loader.stated_spec()
        if stated is not None and not could_be_batch(stated):
            # A source that was asked for batches is believed, unless it has scalars and never batches.
            return bool(self.batch_size and not self.is_bare and self._may_be_odd_batches(stated))
        if not self.is_bare:
            return self.batch_size is not None or self._ignores_batch_size()
        by_graph = lengths.yields_batches(self.root)
        if by_graph is not None:
            return by_graph
        if isinstance(self.loader, PythonLoader):
            return could_be_batch(infer_spec(self.peek()))
        return looks_batched(stated or infer_spec(self.peek(2)))

    def _may_be_odd_batches(self, specs: Specs) -> bool:
        return all(spec.shape for spec in nest.flatten(specs)) or bool(lengths.yields_batches(self.root))

    def _ignores_batch_size(self) -> bool:
        """Return whether a source that was asked for single examples gives batches all the same."""
        specs = self.inferred_spec()
        if not could_be_batch(specs):
            return False
        with open_inputs(self.source, self.source_mode, 2) as pairs:
            if _ranks(specs) != _ranks(pairs.inferred_spec()):
                return False
        return isinstance(self.loader, PythonLoader) or looks_batched(specs)

    def inferred_spec(self, *, batched: bool = False) -> Specs:
        """Return the nest of Spec that the data shows. `batched` leaves the first size open."""
        specs = self.loader.stated_spec()
        if specs is not None:
            return specs
        return self.run(lambda: infer_spec(self.batches, batched=batched))

    @functools.cached_property
    def declared_spec(self) -> Specs | None:
        """The nest of Spec that the source promises for an element, or None."""
        return declared_spec(self.source, self.source_mode, self.batch_size)

    def dummy_element(self) -> Element:
        """Return a made-up element: from the declared specs if they say enough, and else from a look at the data."""
        declared = self.declared_spec
        if declared is not None:
            sized = with_batch_size(declared, self.batch_size) if self.batch_size else declared
            if dummy.specs_suffice(sized):
                return dummy.dummy_inputs(sized)
        if self.batch_size:
            first, *more = self.peek(2)
            if not more:
                first = dummy.repeated_to_size(first, self.batch_size)
            element = dummy.dummy_like(first)
        else:
            element = dummy.dummy_example(self.peek(_EXAMPLES_FOR_A_DUMMY))
        if declared is None:
            return element
        return nest.map_structure(dummy.within_range, declared, element)

    # How many there are.

    def declared_length(self) -> int | None:
        """Return the examples in an epoch, if the source has a method of its own that says."""
        get_length = own_method(self.source, "get_epoch_length")
        if get_length is None:
            return None
        return get_length(self.source_mode)

    def counted_length(self) -> int | None:
        """Return the examples in an epoch, if the graph and the specs say without a pass over the data."""
        count = lengths.finite_length(self.root)
        if count == 0 or (count and not self.is_batched):
            return count
        examples = lengths.examples_per_epoch(self.root)
        if examples is not None or count is None:
            return examples
        sizes = {spec.shape[:1] for spec in nest.flatten(self.loader.stated_spec())}
        if len(sizes) == 1 and all(next(iter(sizes))):
            return count * sizes.pop()[0]
        held = getattr(self.loader.original, "original", None)
        if isinstance(held, Sequence):  # A list of batches, which costs nothing to go through.
            return sum(elements.batch_length(batch) or 0 for batch in self.batches)
        return None

    def example_ids(self) -> Sequence[str] | None:
        get_ids = getattr(self.source, "get_example_ids", None)
        if get_ids is None:
            return None
        return get_ids(self.source_mode)


def frontend_for(data: object) -> type[PythonLoader]:
    """Return the class that reads this Python data."""
    if elements.is_py_dataset(data):
        return PyDatasetLoader
    if elements.is_a(data, "torch", "DataLoader"):
        return TorchLoader
    if elements.is_a(data, "grain", "DataLoader", "IterDataset", "MapDataset"):
        return GrainLoader
    return PythonLoader


def _open_tf_dataset(dataset: Iterable[Element], workspace: Workspace) -> Loader:
    from dsource.pipeline.tfdata.untested import refuse_if_writing, why_stages_are_hidden

    reason = why_stages_are_hidden()
    if reason is None:
        from dsource.pipeline.tfdata.loader import TfLoader

        return TfLoader(dataset, workspace)
    refuse_if_writing(dataset)
    loader = PythonLoader(as_batches(dataset, shuffle=False), workspace)
    loader.blocks_interrupts = True
    warnings.warn(
        f"{reason} The pipeline is read as a whole, through Python: no stage is timed, checked or tuned.", stacklevel=1
    )
    return loader


def _ranks(specs: Specs) -> list[int]:
    return [len(spec.shape) for spec in nest.flatten(specs)]
