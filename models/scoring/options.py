"""What `dsource score` was asked for."""

import dataclasses
from pathlib import Path

from dsource.models.networks import REFERENCE_NETWORKS


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    model: str | None
    features: str | None
    checkpoints: Path | None
    epochs: int | None
    steps_per_epoch: int | None
    batch_size: int | None
    mode: str
    by: str
    count: int
    output: str
    picture: str | None
    seed: int | None
    timeout: float

    @property
    def run_folder(self) -> Path | None:
        if self.model and self.model not in REFERENCE_NETWORKS and Path(self.model).is_dir():
            return Path(self.model)
        return None

    @property
    def saved(self) -> Path | None:
        return self.checkpoints or self.run_folder

    @property
    def remembers_data(self) -> Path | None:
        """The run or the saved model that may record how its data was read and encoded."""
        if not self.saved and self.model and self.model.endswith(".keras"):
            return Path(self.model)
        return self.saved

    @property
    def fixes_input_shape(self) -> bool:
        """Whether the network exists already, and is not made here to fit the data."""
        return bool(self.checkpoints) or self.model not in (None, *REFERENCE_NETWORKS)

    @property
    def asks_for_network(self) -> bool:
        return bool(self.model or self.checkpoints) or self.epochs is not None or self.by != "loss"
