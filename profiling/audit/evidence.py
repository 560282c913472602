"""Everything that the checks may look at."""

from dataclasses import dataclass

from dsource.errors import MissingModeError
from dsource.modes import Mode
from dsource.profiling.audit.mode_data import ModeData
from dsource.source import DataSource

# How a source that was written without MissingModeError turns down a mode.
_REFUSALS = (MissingModeError, NotImplementedError, KeyError, AssertionError)


@dataclass
class Evidence:
    modes: dict[str, ModeData]
    for_training: bool  # False for a bare data set, which may as well be meant for evaluation
    no_eval: str = "there is no eval data"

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
    def incomparable(self) -> str | None:
        """Why train cannot be compared with eval."""
        return self.train.unread or (self.eval.unread if self.eval else self.no_eval)


def build_evidence(source: DataSource, batch_size: int | None, *, for_training: bool) -> Evidence:
    """Build each mode's data, without reading any."""
    train = ModeData(source, Mode.TRAIN, batch_size)
    evidence = Evidence({"train": train}, for_training or not train.is_bare)
    for mode in (Mode.EVAL, Mode.INFER):
        try:
            data = ModeData(source, mode, batch_size)
        except Exception as error:
            is_refusal = isinstance(error, _REFUSALS) or (isinstance(error, ValueError) and _names_a_mode(error))
            if mode is Mode.EVAL and not is_refusal:
                raise
            if mode is Mode.EVAL and not isinstance(error, MissingModeError):
                evidence.no_eval = f"asking for the eval data raised {type(error).__name__}({str(error)[:80]!r})"
        else:
            if data.inputs is not None:
                evidence.modes[str(mode)] = data
                evidence.for_training = True
    return evidence


def _names_a_mode(error: Exception) -> bool:
    return any(word in str(error).lower() for word in ("mode", "eval", "train"))
