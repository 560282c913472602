"""What changed between two profiles."""

import itertools
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from pathlib import PureWindowsPath
from typing import Literal

from dsource.errors import DsourceError
from dsource.profiling.reports.comparison import Run, StageChange
from dsource.profiling.reports.profile import ProfileRecord, StageReport
from dsource.profiling.results import Comparison

_SAME_STEP = 1.2
_SAME_LENGTH = 1.05

StagePair = tuple[StageReport | None, StageReport | None]  # before and after


def compare(before: ProfileRecord, after: ProfileRecord, *, max_slowdown: float | None = None) -> Comparison:
    notes = list(_mismatches(before, after))
    comparable = not notes
    per_example, sizes = False, (1, 1)
    if before.batch_size and after.batch_size and before.batch_size != after.batch_size:
        per_example, sizes = True, (before.batch_size, after.batch_size)
        notes.append(f"Batches hold {sizes[0]} examples before and {sizes[1]} after, so times are per example.")
    old, new = _summarize(before, sizes[0]), _summarize(after, sizes[1])
    basis, reason = _basis(before, after, per_example)
    if reason:
        notes.append(f"{reason}, so the input alone is compared.")
    old_ms, new_ms = (old.real_ms, new.real_ms) if basis == "real" else (old.input_ms, new.input_ms)
    if old.training_seconds and new.training_seconds and _same_examples(before, after):
        basis, old_ms, new_ms = "run", old.training_seconds, new.training_seconds
    elif old.account and new.account:
        notes.append("The runs differ in length, or one's is unknown, so single steps are compared.")
    if not old_ms or not new_ms or min(old_ms, new_ms) < 0:
        raise DsourceError(f"A profile has no positive {basis} time to compare. Run `dsource profile` again.")
    if basis != "input" and not per_example and _differ(old.dummy_ms, new.dummy_ms):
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
        stages=tuple(_stage_change(*pair, sizes) for pair in match_stages(before.stages, after.stages)),
        notes=tuple(notes),
    )


def match_stages(before: Sequence[StageReport], after: Sequence[StageReport]) -> list[StagePair]:
    """List each stage once, paired if it is in both, in the later order. A removed one follows its old neighbour."""
    partners: dict[int, int] = {}  # positions in `after` to positions in `before`
    for identity in (_by_text, _by_function, _by_line):  # the surest first
        unpaired: dict[Hashable, deque[int]] = defaultdict(deque)
        for old in sorted(set(range(len(before))) - set(partners.values())):
            if identity(before[old]):
                unpaired[before[old].stage, identity(before[old])].append(old)
        for new, stage in enumerate(after):
            candidates = unpaired[stage.stage, identity(stage)]
            if candidates and new not in partners:
                partners[new] = candidates.popleft()
    _pair_the_edited(before, after, partners)

    places = {old: new for new, old in partners.items()}
    pairs_at: dict[int, list[StagePair]] = {-1: []}
    for new, stage in enumerate(after):
        pairs_at[new] = [(before[partners[new]] if new in partners else None, stage)]
    place = -1
    for old, stage in enumerate(before):
        place = places.get(old, place)
        if old not in places:
            pairs_at[place].append((stage, None))
    return list(itertools.chain(*pairs_at.values()))


def _by_text(stage: StageReport) -> Hashable:
    return stage.source and (stage.function, "".join(stage.source.split()))


def _by_function(stage: StageReport) -> Hashable:
    if stage.function and "lambda" in stage.function:
        return None
    return stage.function


def _by_line(stage: StageReport) -> Hashable:
    return stage.file and stage.line and (PureWindowsPath(stage.file).name, stage.line, stage.function)


def _pair_the_edited(before: Sequence[StageReport], after: Sequence[StageReport], partners: dict[int, int]) -> None:
    """Pair each stage whose line was rewritten by its kind, and by its place after the last paired stage."""
    taken, old = set(partners.values()), -1
    for new, stage in enumerate(after):
        candidate = old + 1
        while new not in partners and candidate < len(before) and candidate not in taken:
            if before[candidate].stage == stage.stage:
                partners[new] = candidate
                taken.add(candidate)
            candidate += 1
        old = partners.get(new, old)


def _mismatches(before: ProfileRecord, after: ProfileRecord) -> Iterator[str]:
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


def _basis(
    before: ProfileRecord, after: ProfileRecord, per_example: bool
) -> tuple[Literal["real", "input", "run"], str | None]:
    """Choose the time to compare, and say why if it is not the real step, which needs the same consumer in both."""
    if before.step_ms.real is None and after.step_ms.real is None:
        return "input", None
    if before.step_ms.real is None or after.step_ms.real is None:
        return "input", "Only one run has a model or step time"
    if before.account and after.account:  # An edit moves the line by which a loop is named.
        return "real", None
    if before.consumer != after.consumer:
        return "input", f"The runs fed different consumers ({before.consumer}; {after.consumer})"
    if before.machine.backend != after.machine.backend:
        return "input", f"The runs used different backends ({before.machine.backend}; {after.machine.backend})"
    if per_example and before.machine.backend is None:
        return "input", "A fixed step time does not follow the batch size"
    return "real", None


def _same_examples(before: ProfileRecord, after: ProfileRecord) -> bool:
    """Return whether both runs train on about as many examples. Fewer epochs are no gain in speed."""
    old, new = ((profile.batch_size or 1) * sum(fit.steps or 0 for fit in profile.fits) for profile in (before, after))
    return bool(old and new) and max(old / new, new / old) < _SAME_LENGTH


def _differ(old: float | None, new: float | None) -> bool:
    return bool(old and new and max(old / new, new / old) > _SAME_STEP)


def _divide(milliseconds: float | None, examples: int) -> float | None:
    return None if milliseconds is None else milliseconds / examples


def _summarize(profile: ProfileRecord, examples: int) -> Run:
    return Run(
        target=profile.target,
        verdict=profile.verdict,
        stall_fraction=profile.stall_fraction,
        batch_size=profile.batch_size,
        real_ms=_divide(profile.step_ms.real, examples),
        dummy_ms=_divide(profile.step_ms.dummy, examples),
        input_ms=profile.step_ms.input / examples,
        waste=profile.waste,
        run_seconds=profile.run_seconds,
        account=profile.account,
    )


def _stage_change(old: StageReport | None, new: StageReport | None, sizes: tuple[int, int]) -> StageChange:
    stage = new or old
    assert stage is not None
    change = StageChange(status="kept", stage=stage.stage, function=stage.function, file=stage.file, line=stage.line)
    if old is None:
        return replace(change, status="added", after_ms=_divide(stage.load_ms, sizes[1]))
    if new is None:
        return replace(change, status="removed", before_ms=_divide(stage.load_ms, sizes[0]))
    return replace(change, before_ms=_divide(old.load_ms, sizes[0]), after_ms=_divide(new.load_ms, sizes[1]))
