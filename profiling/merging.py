"""One profile from those of a job's ranks. They step together, so each waits for the slowest."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

from dsource.errors import DsourceError
from dsource.profiling.render.account import by_part
from dsource.profiling.reports.profile import AccountPart, AccountRow, Waste
from dsource.profiling.results import Profile
from dsource.units import format_duration

# A rank waits for the others inside these parts. In the rest it does work of its own.
_SHARED: tuple[AccountPart, ...] = ("step", "start-up", "compile", "other")
# A rank is the slow one if its own work takes this much more of the run than that of the usual rank.
_SLOWER_BY = 0.1


def merge_ranks(profiles: Sequence[Profile]) -> Profile:
    """Return the profile of the rank that the others wait for, with the account and the wastes of the whole job."""
    _refuse_strangers(profiles)
    slowest = max(profiles, key=_own_share)
    usual = sorted(map(_own_share, profiles))[(len(profiles) - 1) // 2]
    is_slow = _own_share(slowest) - usual >= _SLOWER_BY
    return dataclasses.replace(
        slowest,
        rank=None,
        slow_rank=slowest.rank if is_slow else None,
        account=_account(profiles, slowest),
        waste=_wastes(profiles),
        notes=(*_notes(profiles, slowest, is_slow=is_slow), *slowest.notes),
    )


def _refuse_strangers(profiles: Sequence[Profile]) -> None:
    if any(profile.rank is None for profile in profiles):
        raise DsourceError(
            "Only the profiles of one job's ranks can be merged, and one of these was not made under a launcher. "
            "Give one file, or use `dsource compare`."
        )
    if len({(profile.target, profile.ranks) for profile in profiles}) > 1:
        raise DsourceError("These profiles come from different jobs. Give only the files of one.")
    [(rank, count)] = collections.Counter(profile.rank for profile in profiles).most_common(1)
    if count > 1:
        raise DsourceError(f"Rank {rank} is there {count} times. Give only the files of one run.")


def _own_share(profile: Profile) -> float:
    return sum(row.share for row in profile.account if row.part not in _SHARED)


def _account(profiles: Sequence[Profile], slowest: Profile) -> tuple[AccountRow, ...]:
    """Take each part of the ranks' own work from the rank with the most of it. That time is not the others' step."""
    rows = [row for row in slowest.account if row.part in _SHARED]
    for part in {row.part for profile in profiles for row in profile.account}.difference(_SHARED):
        shares = [by_part(profile.account).get(part, 0.0) for profile in profiles]
        most = profiles[shares.index(max(shares))]
        rank = most.rank if max(shares) > 2 * min(shares) else None
        rows += [dataclasses.replace(row, rank=rank) for row in most.account if row.part == part]
    stepping = by_part(rows).get("step", 0.0)
    waiting = min(stepping, sum(row.share for row in rows) - 1)
    shares = [row.share * (1 - waiting / stepping) if row.part == "step" else row.share for row in rows]
    merged = (_with_share(row, share / sum(shares), slowest) for row, share in zip(rows, shares, strict=True) if share)
    return tuple(sorted(merged, key=lambda row: -row.share))


def _with_share(row: AccountRow, share: float, profile: Profile) -> AccountRow:
    return dataclasses.replace(row, share=share, seconds=profile.run_seconds and share * profile.run_seconds)


def _wastes(profiles: Sequence[Profile]) -> tuple[Waste, ...]:
    """Return each waste once, as large as it is on its worst rank. One that all ranks have names none."""
    by_place: dict[object, list[Waste]] = collections.defaultdict(list)
    for profile in profiles:
        for waste in profile.waste:
            by_place[waste.kind, waste.file, waste.line].append(waste)
    wastes = []
    for same in by_place.values():
        worst, least = max(same, key=lambda waste: waste.share), min(waste.share for waste in same)
        is_common = len(same) == len(profiles) == profiles[0].ranks and worst.share - least < _SLOWER_BY
        wastes.append(dataclasses.replace(worst, rank=None) if is_common else worst)
    return tuple(sorted(wastes, key=lambda waste: -waste.share))


def _notes(profiles: Sequence[Profile], slowest: Profile, *, is_slow: bool) -> Iterator[str]:
    missing = sorted(set(range(slowest.ranks or 0)) - {profile.rank for profile in profiles})
    if missing:
        yield (
            f"There is no profile of rank {', '.join(map(str, missing))}. It may have died, and any waiting for it "
            "is counted as the step."
        )
    yield f"The times of single steps and stages are those of rank {slowest.rank}."
    for profile in profiles:
        waiting = by_part(profile.account).get("step", 0.0) - by_part(slowest.account).get("step", 0.0)
        if is_slow and waiting >= _SLOWER_BY:
            length = f", or {format_duration(waiting * profile.run_seconds)}" if profile.run_seconds else ""
            yield f"Rank {profile.rank} waits for rank {slowest.rank} for {waiting:.0%} of the run{length}."
            return
