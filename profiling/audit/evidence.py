"""Everything that the checks may look at: each mode's pipeline, what it declares, and the epochs that were read."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from dsource import elements
from dsource.errors import DsourceError, MissingModeError
from dsource.infer import looks_batched
from dsource.inputs import Inputs, Source, open_inputs
from dsource.modes import Mode
from dsource.nest import Element, KeyPath
from dsource.pipeline import lengths
from dsource.pipeline.python.batches import RegeneratedBatches
from dsource.pipeline.randomness import shuffles
from dsource.profiling.audit.by_index import ByIndex, allowed_to_fail, of_loader, of_source
from dsource.profiling.audit.epoch import Epoch, EpochReader, Keeping, by_path
from dsource.profiling.audit.losses import LossCall, keras_loss_name
from dsource.profiling.audit.pipeline import Budget, Pipeline, UnreadableError, Variant, splits, unfinished_stores
from dsource.profiling.audit.relations import Comparison, compare
from dsource.profiling.audit.sample import Sample
from dsource.profiling.audit.watch import Watched
from dsource.profiling.reports.audit import Reading
from dsource.spec import Spec
from dsource.usercode import Line

if TYPE_CHECKING:
    import keras

STEPS_ARGUMENTS = {"train": "steps_per_epoch", "eval": "validation_steps"}


@dataclass(frozen=True)
class Training:
    """What is known of the training that takes the data."""

    model: "keras.Model | None" = None
    options: Mapping[str, Any] = field(default_factory=dict)  # of `fit`, such as `steps_per_epoch`
    call: Line | None = None  # where a script calls `fit`, or has its loop
    watched: Watched = field(default_factory=Watched)

    @property
    def epochs(self) -> int:
        return int(self.options.get("epochs", 1)) - int(self.options.get("initial_epoch", 0))

    def steps(self, mode: str) -> int | None:
        """Return the batches that `fit` is told to take from a mode in each epoch."""
        name = STEPS_ARGUMENTS.get(mode, "")
        steps = self.options.get(name)
        if steps is None or steps <= 0:
            return None
        return int(steps)


class ModeData:
    """One mode. Make all of them before any `watch`. Whatever it reads, a stall names this mode's own line."""

    def __init__(self, inputs: Inputs, reader: EpochReader, budget: Budget, call: Line | None) -> None:
        self.inputs, self.mode, self.root = inputs, inputs.mode, inputs.root
        self.call = call  # where a script trains on it
        self._reader = reader
        self.pipeline = Pipeline(self.root)
        if elements.is_tf_dataset(self.root.dataset):
            from dsource.profiling.audit.tfdata.experiments import TfExperiments

            self.pipeline = TfExperiments(inputs, reader, budget)
        self.endless = lengths.is_endless(self.root)
        self.has_length = lengths.finite_length(self.root) is not None
        self.epochs: list[Epoch] = []
        self.unread: str | None = None  # why there are no epochs
        self.batched = self.used_up = False
        self.seconds = 0.0

    def prepare(self) -> None:
        """Make the copy that is read, and find out what its elements are."""
        with self.inputs.explaining_errors():
            try:
                self.pipeline.fit_copy()
            except UnreadableError as reason:
                self.unread = f"the {self.mode} data was not read: {reason}"
                return
            self.batched = self.inputs.is_batched and not self._yields_sequences()

    def repeats_any(self, others: list["ModeData"]) -> bool:
        """Return whether this is another mode's data again, by the examples' names or else by its first examples."""
        with self._optional_for_infer():
            names = self.inputs.example_ids()
            if names is not None and any(_same_names(names, data.inputs.example_ids()) for data in others):
                return True
        if self.unread or not others:
            return False
        opening = Epoch(batched=self.batched)
        count = 1 if self.batched else 32
        with self.inputs.explaining_errors():
            first = self.inputs.run(lambda: list(elements.first_elements(self.inputs.batches, count)))
        for element in first:
            opening.add(element)
        seen = np.concatenate([data.first.keys for data in others])
        return bool(opening.count) and bool(np.isin(opening.keys, seen).all())

    def watch(self) -> None:
        """Read two epochs, or one stream of two passes if the data is endless."""
        if self.unread:
            return
        started = time.monotonic()
        with self.inputs.explaining_errors():
            self.epochs = self._read_epochs(self.inputs.batches, keeping=("sample", "opening"))
        self.seconds = time.monotonic() - started
        if self.first.count:
            self.used_up = self.inputs.loader.is_one_shot or not self.epochs[-1].count
            return
        batch = lengths.batching(self.root)
        if self.mode is Mode.TRAIN or not (batch and batch.arguments.get("drop_remainder")):
            raise DsourceError(f"In the {self.mode} mode: {elements.empty_error()}")
        self.epochs, self.unread = [], f"the {self.mode} data is empty"

    @property
    def first(self) -> Epoch:
        return self.epochs[0]

    @property
    def sample(self) -> Sample:
        return self.first.sample

    @property
    def users_object(self) -> object:
        """The data set or loader as the user made it. Look at it, but read only `inputs.batches`."""
        original = self.inputs.loader.original
        return getattr(original, "original", original)

    @functools.cached_property
    def by_index(self) -> ByIndex | None:
        """A way to ask for single examples or batches, if the data has one."""
        with self._optional_for_infer():
            return of_loader(self.users_object) or of_source(self.inputs)
        return None

    @functools.cached_property
    def in_own_order(self) -> Epoch | None:
        """One more epoch, in which an example's place is its index. None if the data has no such order."""
        by_index = self.by_index
        if by_index and by_index.counts_examples:
            with allowed_to_fail():
                return self.inputs.run(lambda: self._reader.read(by_index.batches(), batched=True, keeping="sample"))
        if shuffles(self.root) and not splits(self.root):
            return self.pipeline.read_at(self.root, unshuffled=True, keeping="sample")
        return None

    @functools.cached_property
    def unaugmented(self) -> Variant | None:
        return self.pipeline.without_augmentation(self._read_epochs)

    @functools.cached_property
    def unprocessed(self) -> Variant | None:
        return self.pipeline.without_preprocessing(self._read_epochs)

    @property
    def identities(self) -> list[Epoch]:
        """The epochs in which an example best keeps its hash."""
        if self.unaugmented and (self.unaugmented.has_content or shuffles(self.root)):
            return self.unaugmented.epochs
        return self.epochs

    def one_more_epoch(self) -> Epoch:
        """Return another epoch like those in `identities`."""
        batches = self.inputs.batches
        if self.unaugmented and self.identities is self.unaugmented.epochs:
            batches = self.unaugmented.batches
        return self.inputs.run(lambda: self._read(batches, self.first.count_to_match))

    def count_single_examples(self, most: int) -> int:
        """Return how many examples, up to `most`, the source gives when it is asked for no batches."""
        with open_inputs(self.inputs.source, self.inputs.source_mode) as singles:
            return singles.run(lambda: self._reader.read(singles.batches, batched=False, most=most)).count

    @property
    def distortion(self) -> str | None:
        """Why the order that was read is not the order that training will see."""
        if self.unread or self.pipeline.distortion:
            return self.unread or self.pipeline.distortion
        if not (self.first.complete or self.endless) and any(map(shuffles, unfinished_stores(self.root))):
            return "too little was read to fill the cache"
        return None

    @property
    def seen_all(self) -> bool:
        """Whether every example was read at least once."""
        if self.first.complete or not self.endless:
            return self.first.complete
        if self.pass_length:
            return self.first.count >= 2 * self.pass_length
        return starts_over(self.identities[0].whole_keys)

    @functools.cached_property
    def pass_length(self) -> int | None:
        """The examples in an epoch, or in one pass over endless data, where that is known without reading."""
        return self.length_by_graph or self.declared_length

    @property
    def length_by_graph(self) -> int | None:
        """The examples that the graph counts. Batches count only if it shows what they are made of."""
        if not self.pipeline.shows_stages:
            return None
        if self.batched and lengths.batching(self.root) is None:
            return None
        if lengths.is_endless(self.root):
            return lengths.examples_per_pass(self.root)
        if self.batched:
            return lengths.examples_per_epoch(self.root)
        return lengths.finite_length(self.root)

    @functools.cached_property
    def declared_length(self) -> int | None:
        if not self.inputs.is_bare:
            with self._optional_for_infer():
                return self.inputs.declared_length()
        return None

    @functools.cached_property
    def declared(self) -> dict[KeyPath, Spec]:
        """The declared specs of a batch, by the paths of `Epoch.columns`."""
        with self._optional_for_infer():
            return by_path(self.inputs.declared_spec)
        return {}

    def reading(self) -> Reading:
        first = self.first
        return Reading(
            mode=str(self.mode),
            examples=tuple(epoch.count for epoch in self.epochs),
            complete=first.complete,
            limit="endless" if self.endless else first.limit,
            epoch_length=first.count if first.complete else self.pass_length,
            batch_size=max(first.batch_sizes) if self.batched else None,
            seconds=round(self.seconds, 3),
        )

    def _read(self, batches: Iterable[Element], most: int | None, keeping: Keeping = "nothing") -> Epoch:
        return self._reader.read(batches, batched=self.batched, most=most, keeping=keeping)

    def _read_epochs(
        self, batches: Iterable[Element], keeping: tuple[Keeping, Keeping] = ("nothing", "nothing")
    ) -> list[Epoch]:
        def read() -> list[Epoch]:
            if self.endless:  # Training never restarts such data.
                return [self._read(batches, self.pass_length and 2 * self.pass_length + 1024, keeping[0])]
            first = self._read(batches, self.first.count_to_match if self.epochs else None, keeping[0])
            if not first.complete and not self.has_length:
                overran = self.declared_length and first.count > 2 * self.declared_length
                self.endless = bool(overran) or starts_over(first.whole_keys)
            if self.endless or self.inputs.loader.is_one_shot:
                return [first]
            return [first, self._read(batches, first.count_to_match, keeping[1])]

        return self.inputs.run(read)

    def _yields_sequences(self) -> bool:
        """Return whether what a bare data set calls batches are windows of one stream, and so single examples."""
        batch, specs = lengths.batching(self.root), self.inputs.loader.stated_spec()
        if not self.inputs.is_bare or batch is None or specs is None:
            return False
        return self.pipeline.cuts_windows(batch) and not looks_batched(specs)

    def _optional_for_infer(self) -> contextlib.AbstractContextManager[None]:
        """Many sources are written with only train and eval in mind."""
        if self.mode is Mode.INFER:
            return contextlib.suppress(KeyError, ValueError, NotImplementedError)
        return contextlib.nullcontext()


@dataclass
class Evidence:
    modes: dict[str, ModeData]
    for_training: bool  # False for a bare data set, which may as well be meant for evaluation
    no_eval: str  # why there is no eval mode, if there is none
    training: Training

    def watch(self, announce: Callable[[str], object]) -> None:
        """Read each mode. Most sources answer `infer` with the data of another mode, which is not read again."""
        for mode, data in list(self.modes.items()):
            announce(mode)
            data.prepare()
            if data.mode is Mode.INFER and data.repeats_any(self.read):
                del self.modes[mode]
                continue
            if data.mode is not Mode.INFER and not data.unread and data.by_index:
                data.inputs.run(functools.partial(self.training.watched.try_reading_twice, data.by_index))
            data.watch()

    @property
    def train(self) -> ModeData:
        return self.modes["train"]

    @property
    def eval(self) -> ModeData | None:
        return self.modes.get("eval")

    @property
    def read(self) -> list[ModeData]:
        return [data for data in self.modes.values() if data.epochs]

    @property
    def labelled(self) -> list[ModeData]:
        """Those of train and eval that were read."""
        return [data for data in self.read if data.mode is not Mode.INFER]

    @functools.cached_property
    def comparisons(self) -> list[Comparison]:
        """How the features relate to each label, in train and in eval."""
        if self.eval is None or self.incomparable:
            return []
        return list(compare(self.train.first, self.eval.first))

    @functools.cached_property
    def loss_calls(self) -> list[LossCall]:
        """What the losses were given or, for a Keras model that was only handed in, what its loss will be given."""
        model, watched = self.training.model, self.training.watched
        if watched.losses.calls or not self.train.epochs:
            return list(watched.losses.calls)
        loss, output = getattr(model, "loss", None), getattr(model, "output_shape", None)
        labels = self.train.first.of_role("labels")
        if not (isinstance(loss, str) or callable(loss)) or not isinstance(output, tuple) or len(labels) != 1:
            return []
        return [LossCall(keras_loss_name(loss), (None, *output[1:]), (None, *labels[0].shape), self.training.call)]

    @property
    def loop_stirs_the_data(self) -> str | None:
        """Why epochs that are read without the script's own loop may be more alike than its real ones."""
        watched, train = self.training.watched, self.train
        if self.training.model is not None:  # All that Keras' `fit` does between epochs is done here too.
            return None
        if watched.effects_on(train.users_object).is_stirred:
            return "the script's loop shuffles or reseeds the loader between epochs"
        if watched.makes_new_loaders(self.training.call) and not isinstance(train.inputs.batches, RegeneratedBatches):
            return "the script's loop makes a new loader for each epoch"
        return None

    @property
    def incomparable(self) -> str | None:
        """Why train cannot be compared with eval."""
        if self.eval is None:
            return self.train.unread or self.no_eval
        return self.train.unread or self.eval.unread


@contextlib.contextmanager
def open_evidence(
    source: Source, batch_size: int | None, timeout: float, reader: EpochReader, training: Training
) -> Iterator[Evidence]:
    """Build each mode that the source has, without reading any."""
    with contextlib.ExitStack() as stack:

        def build(mode: Mode) -> Inputs:
            inputs = stack.enter_context(open_inputs(source, mode, batch_size, batched=True, timeout=timeout))
            _ = inputs.loader  # A source may turn the mode down only now.
            return inputs

        opened, no_eval = [build(Mode.TRAIN)], "there is no eval data"
        try:
            opened.append(build(Mode.EVAL))
        except MissingModeError:
            pass
        except Exception as error:
            if not _turns_a_mode_down(error):
                raise
            no_eval = f"asking for the eval data raised {type(error).__name__}({str(error)[:80]!r})"
        with contextlib.suppress(Exception):  # Many sources were never meant to have this mode.
            opened.append(build(Mode.INFER))
        budget = Budget(reader.allowance)
        modes = {str(inputs.mode): ModeData(inputs, reader, budget, training.call) for inputs in opened}
        for_training = bool(training.call) or len(opened) > 1 or not opened[0].is_bare
        yield Evidence(modes, for_training, no_eval, training)


def _same_names(names: Sequence[str], others: Sequence[str] | None) -> bool:
    return others is not None and len(names) == len(others) and list(names[:100]) == list(others[:100])


def _turns_a_mode_down(error: Exception) -> bool:
    """Return whether this is how a source that was written without MissingModeError lacks a mode."""
    if isinstance(error, ValueError):
        return any(word in str(error).lower() for word in ("mode", "eval", "train"))
    return isinstance(error, NotImplementedError | KeyError | AssertionError)


def starts_over(keys: np.ndarray) -> bool:
    """Return whether a stream of examples that can be told apart has stopped bringing new ones."""
    start, half = keys[:32], len(keys) // 2
    return len(np.unique(start)) > 0.8 * len(start) and half > 0 and np.isin(keys[half:], keys[:half]).mean() > 0.99
