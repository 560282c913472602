"""The record of every private step that a network's weights have taken. It only ever grows.

It describes the weights only while they are ones that it has seen. So every question about the guarantee first checks
that they are, whichever way they may have changed.
"""

import array
import dataclasses
import itertools
import json
import uuid
import warnings
import weakref
from collections.abc import Sequence

import keras

from dsource.errors import DsourceError
from dsource.keras_compat import all_layers
from dsource.models.privacy import settings
from dsource.models.privacy.accounting import TRAINING, LedgerEntry
from dsource.models.step.seen_weights import SeenWeights

SCHEMA = 2
# Why there is no guarantee. Files hold these codes.
REASONS = {
    "stream": "it took steps on batches that it did not sample itself",
    "seed": "it was trained with a fixed seed",
    "no-noise": "it took steps without noise",
    "no-ledger": "it loaded weights that came without a readable privacy ledger",
    "changed": "its weights were changed outside of private training",
    "unchecked": "its file has no checksums, so it may come from version 0.1.0, whose bound on one example had holes",
    "steered": "a callback steered the training by exact training metrics",
    "kept-state": "its loss or a layer keeps state between examples",
    "statistics": "its data is encoded by statistics that were taken without noise",
}
# With these, steps are still worth counting against a target: for a test, or to finish an older run as it was planned.
STILL_BUDGETED = {"seed", "unchecked", "statistics"}


@dataclasses.dataclass
class Record:
    """One stretch of training. Its id lets two copies of a history merge, with no step lost or counted twice."""

    sampling_rate: float = 0.0
    noise_multiplier: float = 0.0
    steps: int = 0
    microbatched: bool = False
    no_guarantee: str | None = None
    id: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    purpose: str = TRAINING
    delta: float = 0.0
    unit: str = settings.ROW
    population: int = 0
    """The number of units in the data, or 0 in a file that does not say."""
    statistics: str | None = None
    """A digest of the vocabulary or the numbers that these steps gave a layer."""


# Kept by layer and not by model, so that wrapping a trained network, or a part of it, again does not wipe the slate.
_RECORDS: "weakref.WeakKeyDictionary[keras.Layer, dict[str, Record]]" = weakref.WeakKeyDictionary()


class Ledger:
    """The joint history of a network's layers."""

    revision = 0
    """Grows whenever any ledger gains or loads a record, so that a running `fit` can tell cheaply."""

    def __init__(self, network: keras.Model) -> None:
        self._layers = [layer for layer in all_layers(network) if layer is network or _can_learn(layer)]
        # A frozen layer that two networks share learns nothing from either.
        self._learning = [layer for layer in self._layers if layer is network or layer.trainable_weights]
        self.weights = SeenWeights(network)

    def entries(self) -> tuple[LedgerEntry, ...]:
        """Return the steps for statistics and then for training, oldest first. Equal neighbours are joined."""
        stretches = itertools.groupby(
            (record for record in self._records() if record.steps),
            key=lambda own: (own.sampling_rate, own.noise_multiplier, own.microbatched, own.purpose),
        )
        entries = []
        for (rate, noise, microbatched, purpose), stretch in stretches:
            steps, deltas = zip(*((record.steps, record.delta) for record in stretch), strict=True)
            entries.append(LedgerEntry(rate, noise, sum(steps), microbatched, purpose, sum(deltas)))
        return tuple(entries)

    def units(self) -> list[str]:
        """Return what the steps took as the unit of privacy. Their costs add up only if that is one thing."""
        return list(dict.fromkeys(record.unit for record in self._records() if record.steps))

    def population(self) -> int:
        return max((record.population for record in self._records()), default=0)

    def statistics(self) -> set[str | None]:
        return {record.statistics for record in self._records()}

    def reasons_for_no_guarantee(self) -> list[str]:
        self.check_weights()
        return self._recorded_reasons()

    def check_weights(self) -> None:
        """End the guarantee unless private steps, or a file that came with its ledger, account for the weights."""
        if not self.weights.are_known() and not {"stream", "no-ledger", "unchecked"} & set(self._recorded_reasons()):
            self.end_guarantee("changed")

    def begin_training(self) -> None:
        """Take the weights of layers that have had no private step as public. Any later change is checked."""
        if self.weights.take_as_public():
            warnings.warn(
                "The network's weights have changed since it was wrapped. They count as public, so epsilon does not "
                "cover what they learnt before. To resume a private run, load a file that the PrivateModel saved.",
                stacklevel=2,
            )

    def load_without_history(self) -> None:
        """Prepare for a checkpoint that has no ledger. Only one that this ledger has seen can keep the guarantee."""
        if not any(entry.purpose == TRAINING for entry in self.entries()):
            self.end_guarantee("no-ledger")

    def add(self, record: Record) -> None:
        """Enter a record. It stays live: whoever takes the steps counts them in it."""
        _enter(record, self._learning)

    def end_guarantee(self, reason: str) -> None:
        for layer in self._learning:
            if not any(record.no_guarantee == reason for record in _history(layer).values()):
                self.add(Record(no_guarantee=reason))

    def to_json(self) -> str:
        self.check_weights()
        records = [dataclasses.asdict(record) for record in self._records()]
        return json.dumps({"schema": SCHEMA, "records": records, "checksums": self.weights.saved_checksums()})

    def merge_json(self, text: str | bytes) -> None:
        """Take in a saved history, before or after its weights. Later steps stay counted: they may have been seen."""
        try:
            records, checksums = _parse(text)
        except DsourceError:
            # Keras can be told to swallow the error and load the weights all the same.
            self.end_guarantee("no-ledger")
            raise
        self.weights.allow(checksums or [])
        self.check_weights()
        if records:
            self.weights.take_as_public()
        known = {record.id: record for record in self._records()}
        for saved in records:
            record = known.get(saved.id, saved)
            record.steps = max(record.steps, saved.steps)
            _enter(record, self._layers)
        if records and checksums is None:
            self.end_guarantee("unchecked")

    def _recorded_reasons(self) -> list[str]:
        return list(dict.fromkeys(record.no_guarantee for record in self._records() if record.no_guarantee))

    def _records(self) -> list[Record]:
        found: dict[str, Record] = {}
        for record in itertools.chain.from_iterable(_history(layer).values() for layer in self._layers):
            # Layers that were loaded from different checkpoints of one run disagree on how far it went.
            if record.id not in found or record.steps > found[record.id].steps:
                found[record.id] = record
        return sorted(found.values(), key=lambda record: record.purpose == TRAINING)


def _can_learn(layer: keras.Layer) -> bool:
    return bool(layer.weights) or hasattr(layer, "adapt")


def _history(layer: keras.Layer) -> dict[str, Record]:
    return _RECORDS.setdefault(layer, {})


def _enter(record: Record, layers: list[keras.Layer]) -> None:
    Ledger.revision += 1
    for layer in layers:
        _history(layer)[record.id] = record


def _parse(text: str | bytes) -> tuple[list[Record], Sequence[int] | None]:
    """Return the saved records, and the checksums of the weights that were saved with them."""
    try:
        document = json.loads(text)
        if document["schema"] not in range(1, SCHEMA + 1):
            raise DsourceError(f"it has schema {document['schema']!r}, which needs a newer dsource")
        records = [
            Record(
                settings.checked_rate(saved["sampling_rate"]),
                settings.checked_noise(saved["noise_multiplier"]),
                settings.checked_count("steps", saved["steps"]),
                bool(saved["microbatched"]),
                saved["no_guarantee"],
                saved["id"],
                str(saved.get("purpose", TRAINING)),
                settings.checked_rate(saved.get("delta", 0)),
                str(saved.get("unit", settings.ROW)),
                settings.checked_count("population", saved.get("population", 0)),
                saved.get("statistics"),
            )
            for saved in document["records"]
        ]
        if "checksums" not in document:
            return records, None
        return records, array.array("Q", document["checksums"])
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        raise DsourceError(f"Cannot read the saved privacy ledger: {error}") from error
