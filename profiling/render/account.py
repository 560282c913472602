"""The account of a whole run in the terminal, and the words that its page shares."""

import collections
from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.table import Table

from dsource.profiling.render.text import location, plain
from dsource.profiling.reports.profile import AccountPart, AccountRow, FitShare, ProfileRecord
from dsource.units import format_duration

_COLOURS: dict[AccountPart, str] = {"step": "green", "start-up": "dim", "compile": "dim", "other": "dim"}
_BAR_WIDTH = 12
_LEAST_SHOWN = 0.01
_MOST_ROWS = 7


def headline(profile: ProfileRecord) -> str:
    if profile.run_seconds is None:
        return f"{_of_ranks(profile)}The run's length is unknown. The time that was seen goes to:"
    return f"{_of_ranks(profile)}The run will take about {format_duration(profile.run_seconds)}."


def _of_ranks(profile: ProfileRecord) -> str:
    if profile.rank is not None:
        return f"Rank {profile.rank} of {profile.ranks}. "
    if profile.slow_rank is not None:
        return f"Rank {profile.slow_rank} of {profile.ranks} is the slow one. "
    return f"{profile.ranks} ranks. " if profile.ranks else ""


def label(row: AccountRow) -> str:
    """Return the callback and the rank that a row is about, as far as it has them."""
    return ", ".join(filter(None, [row.name, None if row.rank is None else f"rank {row.rank}"]))


def by_part(account: Sequence[AccountRow]) -> dict[AccountPart, float]:
    """Return the share of each part, largest first."""
    shares: dict[AccountPart, float] = collections.defaultdict(float)
    for row in account:
        shares[row.part] += row.share
    return dict(sorted(shares.items(), key=lambda item: -item[1]))


def shown_rows(account: Sequence[AccountRow]) -> list[AccountRow]:
    return [row for row in account if row.share >= _LEAST_SHOWN]


def duration(seconds: float | None) -> str:
    return "" if seconds is None else format_duration(seconds)


def render_account(profile: ProfileRecord) -> RenderableType:
    table = Table.grid(padding=(0, 1), expand=True)
    for justify in ("left", "right", "left", "right", "left"):
        table.add_column(justify=justify, no_wrap=True)
    table.add_column(no_wrap=True, overflow="ellipsis", ratio=1)
    for row in shown_rows(profile.account)[:_MOST_ROWS]:
        colour = _COLOURS.get(row.part, "yellow")
        table.add_row(plain(row.part, "bold"), *_cells(row, colour, label(row)))
    if len(profile.fits) > 1:
        largest = sorted(profile.fits, key=lambda fit: -fit.share)[:_MOST_ROWS]
        for number, fit in enumerate(profile.fits, 1):
            if fit in largest:
                table.add_row(plain(f"fit {number}{'*' * fit.is_profiled}", "bold"), *_cells(fit, "blue", None))
    lines: list[RenderableType] = [plain(headline(profile), "bold"), table]
    if len(profile.fits) > 1:
        more = f" --json and --html list all {len(profile.fits)} fits." if len(profile.fits) > _MOST_ROWS else ""
        lines.append(plain(f"* The times of single steps below are this one's.{more}", "dim"))
    return Group(*lines, "")


def _cells(row: AccountRow | FitShare, colour: str, name: str | None) -> Iterator[RenderableType]:
    yield f"{row.share:.0%}"
    yield plain("█" * round(row.share * _BAR_WIDTH) or "▏", colour)
    yield duration(row.seconds)
    yield plain(location(row.file, row.line, short=True))
    yield plain(": ".join(filter(None, [name, row.source])), "cyan")
