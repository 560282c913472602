"""Raw timings, in seconds. Analysis reads nothing else."""

from dataclasses import dataclass, field


@dataclass
class Block:
    """A run of consecutive steps. The first step of an epoch is in neither list."""

    steps: list[float] = field(default_factory=list)
    waits: list[float] = field(default_factory=list)  # the part of each step spent getting its batch
    seconds: float = 0.0  # of all its steps
    cpu_seconds: float = 0.0
    count: int = 0


@dataclass
class Samples:
    """`lanes` has a Block per round for each of `input`, `real`, `dummy` and `host` that was timed."""

    lanes: dict[str, list[Block]]
    epoch_starts: list[float]  # waits for an epoch's first batch
    batches_per_epoch: int | None = None
    starts_count: bool = False  # whether those waits belong to the steady state
    unseen_pause: tuple[float, int] | None = None  # (seconds, batches apart), if the real steps never reached one
