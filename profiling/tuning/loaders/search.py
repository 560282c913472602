"""The search on a loader that runs Python. A plan is the settings that differ from the user's."""

import warnings
from collections.abc import Callable, Iterator, Sequence

from dsource.explain import summary
from dsource.pipeline.construction import Made
from dsource.pipeline.grain.loader import GrainLoader
from dsource.pipeline.loader import Loader
from dsource.pipeline.python.py_dataset import PyDatasetLoader
from dsource.pipeline.torch.loader import TorchLoader
from dsource.profiling.tuning.loaders.grain import GrainKnobs
from dsource.profiling.tuning.loaders.knobs import Knobs, Step, Values
from dsource.profiling.tuning.loaders.py_dataset import PyDatasetKnobs
from dsource.profiling.tuning.loaders.torch import TorchKnobs
from dsource.profiling.tuning.observations import difference
from dsource.profiling.tuning.patcher import Patcher
from dsource.profiling.tuning.reader import Reader
from dsource.profiling.tuning.safety.hazard import Hazard
from dsource.profiling.tuning.safety.surroundings import Surroundings
from dsource.profiling.tuning.search import Place, Search
from dsource.profiling.tuning.settings import Settings
from dsource.profiling.tuning.source.operations import AlsoSet
from dsource.profiling.tuning.speeds import Timing, Trainer
from dsource.reading import OutOfTimeError

KNOBS: dict[type[Loader], type[Knobs]] = {
    TorchLoader: TorchKnobs,
    GrainLoader: GrainKnobs,
    PyDatasetLoader: PyDatasetKnobs,
}
_MOST_OTHERS = 4


def knobs_for(
    reader: Reader, settings: Settings, surroundings: Surroundings | None = None, made: Sequence[Made] = ()
) -> Knobs | None:
    """Return None for a loader that has no settings, such as a generator."""
    loader = reader.inputs.loader
    if not isinstance(loader, TorchLoader | GrainLoader | PyDatasetLoader):
        return None
    # The count was measured, which PyTorch's rule of thumb was not.
    warnings.filterwarnings("ignore", "This DataLoader will create")
    warnings.filterwarnings("ignore", "'pin_memory' argument is set")  # Each copy would say so again.
    return KNOBS[type(loader)](loader, reader, settings, surroundings or Surroundings.unknown(), made)


class LoaderSearch(Search[Values, Step]):
    window_seconds = 0.3
    stops_at_a_loss = True

    def __init__(
        self,
        knobs: Knobs,
        trainer: Trainer | None,
        patcher: Patcher | None = None,
        announce: Callable[[str], object] = str,
    ) -> None:
        super().__init__({}, knobs.settings, trainer, patcher, announce)
        self.knobs, self.notes = knobs, knobs.notes
        self._others: dict[int, Knobs] = {}

    def prepare(self) -> None:
        _ = self.knobs.original  # Its own errors are no fault of a fix's.

    def openings(self, plan: Values) -> Iterator[tuple[Place, Iterator[Step]]]:
        offered = {win.rewrite for win in self.offers}
        for place, ladder in self.knobs.ladders(plan):
            if place[0] not in offered:  # A lesser way to do the same has the same hazard.
                yield place, ladder

    def time(self, plan: Values, seconds: float, trainer: Trainer | None) -> Timing:
        return self.knobs.time(seconds, trainer, plan)

    def find_hazard(self, base: Values, fix: Step) -> Hazard | None:
        return self.knobs.hazard(fix.plan)

    def fault(self, base: Values, fix: Step) -> str | None:
        return _difference(self.knobs, fix, fix.plan)

    def harm_to_others(self, fix: Step, also_set: AlsoSet) -> str | None:
        others = {id(other): (other, fix.plan) for other in self.knobs.others(fix.operations[0].call)}
        for call, name in also_set.items():
            for other in self.knobs.others(call) if call else self.knobs.others_with(name):
                others.setdefault(id(other), (other, {name: fix.plan[name]}))
        if len(others) > _MOST_OTHERS:
            return f"The edit reaches {len(others)} other loaders, and dsource checks up to {_MOST_OTHERS}."
        for key, (other, values) in others.items():
            if key not in self._others:
                self._others[key] = self.knobs.like(other)
            harm = self._harm_to(self._others[key], fix, values)
            if harm:
                return f"The edit reaches another loader too. {harm}"
        return self.knobs.unseen_others(fix.operations[0].call)

    def _harm_to(self, knobs: Knobs, step: Step, values: Values) -> str | None:
        try:
            hazard = knobs.hazard(values)
            if hazard and not (hazard.only_redraws and self.settings.reorder):
                return hazard.reason
            fault = _difference(knobs, step, values)
            return fault and f"There it {fault}."
        except OutOfTimeError:
            raise
        except Exception as error:
            return f"There it fails ({summary(error)})."
        finally:
            knobs.loader.restore()


def _difference(knobs: Knobs, step: Step, values: Values) -> str | None:
    found = knobs.observe(knobs.original.count, values, may_be_random=bool(knobs.original.random))
    return difference(knobs.original, found, reorder="reorder" in step.needs, could_race=step.could_race)
