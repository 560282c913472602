"""Which of a job's processes this one is, as its launcher says."""

import json
import os
from typing import NamedTuple

# Those of torchrun and Accelerate come first, since Slurm or MPI may in turn have started that launcher.
_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


class Member(NamedTuple):
    rank: int
    ranks: int


def job_member() -> Member | None:
    """Return this process's place in a job of several ranks, or None if it runs alone."""
    member = _by_tensorflow() or _by_variables()
    return member if member and member.ranks > 1 else None


def _by_variables() -> Member | None:
    for names in _VARIABLES:
        values = [os.environ.get(name, "") for name in names]
        if all(value.isdecimal() for value in values):
            return Member(*map(int, values))
    return None


def _by_tensorflow() -> Member | None:
    config = json.loads(os.environ.get("TF_CONFIG") or "{}")
    cluster, task = config.get("cluster", {}), config.get("task", {})
    chiefs, workers = len(cluster.get("chief", ())), len(cluster.get("worker", ()))
    first = {"chief": 0, "worker": chiefs}.get(task.get("type"))
    return None if first is None else Member(first + int(task.get("index", 0)), chiefs + workers)
