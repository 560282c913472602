"""A run's folder: `run.json`, one `epoch-0001` folder for each epoch, and the final model.

An epoch's folder is written under another name and then renamed, so one that exists is whole.
"""

import dataclasses
import json
import os
import re
import shutil
import uuid
import warnings
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from dsource.errors import DsourceError
from dsource.explain import summary
from dsource.files import atomic_path, write_text
from dsource.models.saving import load_saved, saved_config
from dsource.models.training.settings import RunData, Settings

if TYPE_CHECKING:
    import keras

SCHEMA = 1
_DRAFT = ".unfinished-"
# The weights of the PrivateModel around the network, which hold its ledger.
_PRIVATE = "private.weights.h5"
T = TypeVar("T")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Epoch:
    epoch: int
    steps: int
    seconds: float | None
    step_ms: float | None  # the mean time from one step's end to the next's, which leaves out tracing
    learning_rate: float
    metrics: dict[str, float | None]

    def publishable(self) -> "Epoch":
        """Return a private epoch without what has no noise: its metrics, and times that follow the batches."""
        metrics = {name: value for name, value in self.metrics.items() if name == "epsilon"}
        return dataclasses.replace(self, seconds=None, step_ms=None, metrics=metrics)


@dataclasses.dataclass(frozen=True, kw_only=True)
class State:
    """What a checkpoint holds beside the network and its optimizer."""

    schema: int = SCHEMA
    history: tuple[Epoch, ...]
    iterations: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class _RunFile:
    schema: int = SCHEMA
    settings: Settings
    data: RunData | None = None  # Runs of the first release have none.


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    folder: Path
    state: State

    @property
    def epoch(self) -> int:
        return self.state.history[-1].epoch

    @property
    def learning_rate(self) -> float:
        return self.state.history[-1].learning_rate

    def load_network(self, *, compile: bool = True) -> "keras.Model":
        """Return the bare network with this epoch's weights, compiled as in the run."""
        if self._file.suffix != ".keras":
            raise DsourceError(f"{self.folder} holds only weights. Name the model too, as --model file.py:name.")
        if not zipfile.is_zipfile(self._file):
            raise DsourceError(
                f"{self._file} is missing or damaged. To use the epochs before it, delete that epoch's folder."
            )
        return load_saved(self._file, compile=compile)

    def load_weights(self, network: "keras.Model") -> None:
        """Put this epoch's weights into `network`, and its optimizer's state if that is built."""
        _load_weights(network, self._file)

    def load_ledger(self, private: "keras.Model") -> None:
        _load_weights(private, self.folder / _PRIVATE)

    @property
    def _file(self) -> Path:
        weights = self.folder / "network.weights.h5"
        return weights if weights.exists() else self.folder / "network.keras"


def list_checkpoints(folder: str | os.PathLike[str]) -> list[Checkpoint]:
    """Return a run's checkpoints, oldest first."""
    found = _epoch_folders(Path(folder))
    if not found:
        raise DsourceError(f"{folder} holds no checkpoints. Give the --output folder of `dsource train`.")
    return [_read_checkpoint(path) for path in found]


def data_of_run(folder: Path) -> RunData | None:
    """Return what a run remembers of its data, or None if it has no record or the folder is no run.

    A private run's `model.keras` may stand for the folder, since it holds the encoding.
    """
    if folder.suffix == ".keras" and zipfile.is_zipfile(folder):
        encoding = saved_config(folder).get("encoding")
        return RunData(target="", encoding=json.loads(encoding)) if isinstance(encoding, str) else None
    if not (folder / "run.json").exists():
        return None
    return _read(_RunFile, folder / "run.json").data


class RunFolder:
    def __init__(self, path: str | os.PathLike[str], *, resume: bool) -> None:
        """Looks at the folder and changes nothing."""
        self.path = Path(path).absolute()
        epochs = _epoch_folders(self.path)
        finals = [name for name in ("model.keras", "model.weights.h5") if (self.path / name).exists()]
        if epochs and not resume:
            raise DsourceError(f"{path} already holds a run. Add --resume to continue it, or choose another --output.")
        if finals and not epochs:
            raise DsourceError(f"{path} holds {finals[0]}, which training would replace. Choose another --output.")
        self.last = _read_checkpoint(epochs[-1]) if epochs else None
        self.settings: Settings | None = None
        self.data: RunData | None = None
        if resume and (epochs or (self.path / "run.json").exists()):
            saved = _read(_RunFile, self.path / "run.json")
            self.settings, self.data = saved.settings, saved.data

    def begin(self, settings: Settings, data: RunData) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        for draft in self.path.glob(f"{_DRAFT}*"):
            shutil.rmtree(draft)
        _write(_RunFile(settings=settings, data=data), self.path / "run.json")

    def save_epoch(self, network: "keras.Model", state: State, private: "keras.Model | None") -> None:
        final = self.path / f"epoch-{state.history[-1].epoch:04}"
        if final.exists():
            raise DsourceError(f"{final} appeared while training: another run is writing to this folder.")
        draft = self.path / f"{_DRAFT}{uuid.uuid4().hex[:8]}"
        draft.mkdir()
        _save_network(network, draft / "network")
        if private is not None:
            private.save_weights(draft / _PRIVATE)
            state = dataclasses.replace(state, history=tuple(epoch.publishable() for epoch in state.history))
        _write(state, draft / "state.json")
        for file in draft.iterdir():
            # Otherwise a power cut can keep the rename and lose the contents.
            with file.open("rb+") as written:
                os.fsync(written.fileno())
        draft.rename(final)

    def save_statement(self, text: str) -> None:
        write_text(self.path / "privacy.txt", text + "\n")

    def save_model(self, network: "keras.Model") -> Path:
        return _save_network(network, self.path / "model")


def _load_weights(model: "keras.Model", file: Path) -> None:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Skipping variable loading for optimizer")
            model.load_weights(file)
    except Exception as error:
        raise DsourceError(
            f"Cannot load {file} into the model: {summary(error)}\n"
            "Give the model that the run began with or, if the file is damaged, delete that epoch's folder."
        ) from error


def _save_network(network: "keras.Model", stem: Path) -> Path:
    """Save the model or, if it has no config, its weights, and return the file. Both hold the optimizer's state."""
    try:
        with atomic_path(stem.with_suffix(".keras")) as draft:
            network.save(draft)
        return stem.with_suffix(".keras")
    except (NotImplementedError, TypeError):
        with atomic_path(stem.with_suffix(".weights.h5")) as draft:
            network.save_weights(draft)
        return stem.with_suffix(".weights.h5")


def _epoch_folders(folder: Path) -> list[Path]:
    found = [path for path in folder.glob("epoch-*") if re.fullmatch(r"epoch-[0-9]+", path.name) and path.is_dir()]
    return sorted(found, key=lambda path: int(path.name.removeprefix("epoch-")))


def _read_checkpoint(folder: Path) -> Checkpoint:
    return Checkpoint(folder, _read(State, folder / "state.json"))


def _write(document: State | _RunFile, path: Path) -> None:
    write_text(path, json.dumps(dataclasses.asdict(document), indent=2, allow_nan=False) + "\n")


def _read(kind: type[T], path: Path) -> T:
    import pydantic

    try:
        fields = json.loads(path.read_bytes())
        if fields["schema"] <= SCHEMA:
            return pydantic.TypeAdapter(kind).validate_python(fields)
    except (OSError, ValueError, KeyError, TypeError) as error:
        fix = "Delete that epoch's folder to use the ones before it." if kind is State else "Choose another --output."
        raise DsourceError(f"{path} is missing or damaged. {fix}") from error
    raise DsourceError(f"{path} was written by a newer dsource. Upgrade to read it.")
