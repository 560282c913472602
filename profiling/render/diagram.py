"""Arranging a profile's stages as the tree that the page draws."""

from collections import defaultdict
from dataclasses import dataclass, field

from dsource.profiling.reports.profile import Profile, StageReport

# Browsers stop nesting elements at some depth, and a long run of `concatenate` would pass it.
_MAX_DEPTH = 12


@dataclass
class Node:
    stage: StageReport
    heat: float  # its load over the greatest, from 0 to 1
    is_choke: bool
    inner: list["Chain"]  # the data sets that its function builds


@dataclass
class Chain:
    """Stages that each read the one before. The first reads the branches."""

    nodes: list[Node] = field(default_factory=list)
    branches: list["Chain"] = field(default_factory=list)
    is_cut: bool = False  # its branches are left out


def arrange(profile: Profile) -> list[Chain]:
    ids = {stage.id for stage in profile.stages}
    readers: dict[int | None, list[StageReport]] = defaultdict(list)
    for stage in profile.stages:
        readers[stage.feeds if stage.feeds in ids else None].append(stage)
    greatest = max((stage.load_ms or 0 for stage in profile.stages), default=0)
    if profile.verdict == "compute-bound":
        # Beside a slower model, even the costliest stage is no trouble.
        greatest = max(greatest, profile.step_ms.dummy or 0)
    choke_id = profile.choke.stage_id if profile.choke else None

    def chain_to(last: StageReport, depth: int) -> Chain:
        chain, inputs = Chain(is_cut=depth >= _MAX_DEPTH), [last]
        while len(inputs) == 1:
            stage = inputs[0]
            inputs, inner = [], []
            for source in readers.pop(stage.id, []):
                if source.inner and not stage.inner:
                    inner.append(chain_to(source, depth + 1))
                else:
                    inputs.append(source)
            heat = max(0, stage.load_ms or 0) / greatest if greatest > 0 else 0
            chain.nodes.append(Node(stage, heat, stage.id == choke_id, inner))
        chain.nodes.reverse()
        chain.is_cut = chain.is_cut and bool(inputs)
        chain.branches = [] if chain.is_cut else [chain_to(source, depth + 1) for source in inputs]
        return chain

    return [chain_to(last, 0) for last in readers.pop(None, [])]
