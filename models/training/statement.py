"""A private run's statement: whom it protects, what it spent on what, and what it took as public."""

import dataclasses
import itertools
import math

import keras

from dsource.explain import printable
from dsource.models.privacy.accounting import total_epsilon
from dsource.models.privacy.column_encoder import ColumnEncoder
from dsource.models.privacy.settings import GROUP, ROW


@dataclasses.dataclass(frozen=True)
class Spending:
    purpose: str
    steps: int
    epsilon_alone: float | None  # These add up to more than the whole.


@dataclasses.dataclass(frozen=True)
class Privacy:
    epsilon: float | None
    delta: float
    noise_multiplier: float | None
    no_guarantee: str | None  # why `epsilon` is None
    unit: str
    spent: tuple[Spending, ...]
    public: tuple[str, ...]

    def text(self) -> str:
        if self.epsilon is None:
            return f"No privacy guarantee: {self.no_guarantee}"
        whom = f"one {self.unit}" if self.unit in (ROW, GROUP) else f"all rows with one value of {self.unit}"
        costs = [f"{part.purpose} {format_epsilon(part.epsilon_alone or 0)}" for part in self.spent]
        lines = [
            f"The weights are private with epsilon {format_epsilon(self.epsilon)} at delta {self.delta:g}, for adding "
            f"or removing {whom}. So is all else in the run's folder. The metrics that are shown are not.",
            f"Epsilon of each part alone: {'; '.join(costs)}.",
            f"Taken as public: {'; '.join(self.public)}.",
        ]
        return "\n".join(map(printable, lines))


def privacy_of(model: keras.Model) -> Privacy:
    spent = []
    for purpose, group in itertools.groupby(model.ledger, lambda entry: entry.purpose):
        entries = list(group)
        alone = total_epsilon(entries, model.delta, model.accountant)
        spent.append(Spending(purpose, sum(entry.steps for entry in entries), _finite(alone)))
    return Privacy(
        _finite(model.epsilon()),
        model.delta,
        model.noise_multiplier,
        model.no_guarantee,
        model.privacy_unit,
        tuple(spent),
        _public_facts(model),
    )


def format_epsilon(value: float) -> str:
    return f"{math.ceil(value * 1000) / 1000:.3f}"  # Rounding down would claim more privacy than there is.


def _public_facts(model: keras.Model) -> tuple[str, ...]:
    facts = [f"the number of {'examples' if model.privacy_unit == ROW else 'groups'}"]
    if isinstance(model.encoding.features, ColumnEncoder):
        facts.append("the files' format and the names of their columns")
    else:
        facts.append("the files' format and an example's shape")
    facts.append("the command's options and any classes that were declared")
    facts.append("the network as it was before training")
    if model.public_statistics:
        facts.append("the statistics in its adapted layers")
    return tuple(facts)


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
