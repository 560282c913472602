"""What changed between two profiles."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import PureWindowsPath
from typing import Literal

from dsource.errors import DsourceError
from dsource.profiling.reports.comparison import Comparison, Run, StageChange
from dsource.profiling.reports.profile import Profile, StageReport

_SAME_STEP = 1.2

# What makes two stages of one kind the same, surest first. None means that the stage lacks this evidence.
_EVIDENCE: tuple[Callable[[StageReport], Hashable], ...] = (
    lambda stage: stage.source and (stage.function, "".join(stage.source.split())),
    lambda stage: None if "lambda" in (stage.function or "lambda") else stage.function,
    lambda stage: stage.file and stage.line and (PureWindowsPath(stage.file).name, stage.line, stage.function),
)


def compare(before: Profile, after: Profile, *, max_slowdown: float | None = None) -> Comparison:
    notes = list(_mismatches(before, after))
    comparable = not notes
    per_example = bool(before.batch_size and after.batch_size and before.batch_size != after.batch_size)
    sizes = (before.batch_size or 1, after.batch_size or 1) if per_example else (1, 1)
    if per_example:
        notes.append(f"Batches hold {sizes[0]} examples before and {sizes[1]} after, so times are per example.")
    old, new = _run(before, sizes[0]), _run(after, sizes[1])
    basis, reason = _basis(before, after, per_example)
    if reason:
        notes.append(f"{reason}, so the input alone is compared.")
    old_ms, new_ms = (old.real_ms, new.real_ms) if basis == "real" else (old.input_ms, new.input_ms)
    if not old_ms or not new_ms or min(old_ms, new_ms) < 0:
        raise DsourceError(f"A profile has no positive {basis} time to compare. Run `dsource profile` again.")
    if basis == "real" and not per_example and _differ(old.dummy_ms, new.dummy_ms):
        notes.append("The step on dummy data changed too: the model is not the same, or the machine was busier.")
    if "inconclusive" in (before.verdict, after.verdict):
        notes.append("A run was inconclusive, so a small change may be noise.")
    return Comparison(
        before=old,
        after=new,
        per="example" if per_example else "batch",
        basis=basis,
        slowdown=new_ms / old_ms - 1,
        max_slowdown=max_slowdown,
        comparable=comparable,
        stages=tuple(_change(*pair, sizes) for pair in match_stages(before.stages, after.stages)),
        notes=tuple(notes),
    )


def match_stages(
    before: Sequence[StageReport], after: Sequence[StageReport]
) -> list[tuple[StageReport | None, StageReport | None]]:
    """Every stage once, paired where it is in both, in the later order. A removed one follows its old neighbour."""
    partners: dict[int, int] = {}  # positions in `after` to positions in `before`
    for evidence in _EVIDENCE:
        waiting: dict[Hashable, deque[int]] = defaultdict(deque)
        for old in sorted(set(range(len(before))) - set(partners.values())):
            if key := evidence(before[old]):
                waiting[before[old].stage, key].append(old)
        for new, stage in enumerate(after):
            if new not in partners and (candidates := waiting.get((stage.stage, evidence(stage)))):
                partners[new] = candidates.popleft()
    _pair_the_edited(before, after, partners)

    places = {old: new for new, old in partners.items()}
    removed_after, place = defaultdict(list), -1
    for old, stage in enumerate(before):
        place = places.get(old, place)
        if old not in places:
            removed_after[place].append(stage)
    pairs: list[tuple[StageReport | None, StageReport | None]] = [(stage, None) for stage in removed_after[-1]]
    for new, stage in enumerate(after):
        pairs.append((before[partners[new]] if new in partners else None, stage))
        pairs += [(gone, None) for gone in removed_after[new]]
    return pairs


def _pair_the_edited(before: Sequence[StageReport], after: Sequence[StageReport], partners: dict[int, int]) -> None:
    """A stage whose line was rewritten is known by its kind, and by its place after the last paired stage."""
    taken, old = set(partners.values()), -1
    for new, stage in enumerate(after):
        candidate = old + 1
        while new not in partners and candidate < len(before) and candidate not in taken:
            if before[candidate].stage == stage.stage:
                partners[new] = candidate
                taken.add(candidate)
            candidate += 1
        old = partners.get(new, old)


def _mismatches(before: Profile, after: Profile) -> Iterator[str]:
    old, new = before.machine, after.machine
    if before.mode != after.mode:
        yield f"The modes differ: {before.mode} and {after.mode}."
    if old.cores != new.cores:
        yield f"The machines differ: {old.cores} and {new.cores} cores."
    devices = old.device_name or old.device, new.device_name or new.device
    if all(devices) and devices[0] != devices[1]:
        yield f"The devices differ: {devices[0]} and {devices[1]}."
    if (before.batch_size is None) != (after.batch_size is None):
        yield "Only one run has a known batch size, so their batches may differ."


def _basis(before: Profile, after: Profile, per_example: bool) -> tuple[Literal["real", "input"], str | None]:
    """Real steps say what training gains or loses, but only if the same thing consumed the data."""
    if before.step_ms.real is None or after.step_ms.real is None:
        return "input", None if before.step_ms.real == after.step_ms.real else "Only one run has a model or step time"
    if before.consumer != after.consumer:
        return "input", f"The runs fed different consumers ({before.consumer}; {after.consumer})"
    if before.machine.backend != after.machine.backend:
        return "input", f"The runs used different backends ({before.machine.backend}; {after.machine.backend})"
    if per_example and before.machine.backend is None:
        return "input", "A fixed step time does not follow the batch size"
    return "real", None


def _differ(old: float | None, new: float | None) -> bool:
    return bool(old and new and max(old / new, new / old) > _SAME_STEP)


def _share(milliseconds: float | None, examples: int) -> float | None:
    return None if milliseconds is None else milliseconds / examples


def _run(profile: Profile, examples: int) -> Run:
    return Run(
        target=profile.target,
        verdict=profile.verdict,
        stall_fraction=profile.stall_fraction,
        batch_size=profile.batch_size,
        real_ms=_share(profile.step_ms.real, examples),
        dummy_ms=_share(profile.step_ms.dummy, examples),
        input_ms=profile.step_ms.input / examples,
    )


def _change(old: StageReport | None, new: StageReport | None, sizes: tuple[int, int]) -> StageChange:
    stage = new or old
    assert stage is not None
    return StageChange(
        status="kept" if old and new else "added" if new else "removed",
        stage=stage.stage,
        function=stage.function,
        file=stage.file,
        line=stage.line,
        before_ms=_share(old.load_ms, sizes[0]) if old else None,
        after_ms=_share(new.load_ms, sizes[1]) if new else None,
    )
