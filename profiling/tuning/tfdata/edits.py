"""Describing a rewrite as what the user would type, and where."""

from collections.abc import Mapping, Sequence

from dsource.cells import on_line
from dsource.pipeline.tfdata.stage import TfStage
from dsource.profiling.reports.tuning import Edit
from dsource.profiling.tuning.changes import THREAD_SAFETY, edit_line, keywords
from dsource.profiling.tuning.tfdata.plan import PlanStage


def function_name(stage: TfStage, otherwise: str) -> str:
    name = getattr(stage, "function_name", stage.function and stage.function.name)
    if name and name.isidentifier():
        return name
    return otherwise


def named(stage: TfStage) -> str:
    """Return the call as the user would recognize it, such as `map(decode)`."""
    if stage.site and stage.site.called != stage.kind:
        return f"{stage.site.called}(...)"
    return f"{stage.kind}({function_name(stage, '...')})"


def located(stage: TfStage) -> str:
    if stage.site is None:
        return named(stage)
    return f"{named(stage)} {on_line(stage.site.file, stage.site.line)}"


def at(stage: TfStage, instruction: str, code: str | None = None) -> Edit:
    if stage.site is None:
        return Edit(instruction=f"At {named(stage)}: {instruction}", code=code)
    return edit_line(stage.site.file, stage.site.line, instruction, code)


def pass_to(stage: TfStage, arguments: Mapping[str, object]) -> Edit:
    return at(stage, f"Pass to {named(stage)}:", keywords(arguments))


def add_after(stage: PlanStage, code: str) -> Edit:
    if not stage.added:
        return at(stage, f"Directly after {named(stage)}, add:", code)
    typed = next(earlier for earlier in stage.chain() if not earlier.added)
    return at(typed, f"After {named(typed)} and what was added to it, add:", code)


def thread_safety(stages: Sequence[PlanStage]) -> str | None:
    """Return the caveat for running these stages in parallel, if any of them calls Python."""
    names = " and ".join(located(stage) for stage in stages if stage.effects.runs_python)
    if not names:
        return None
    return THREAD_SAFETY.format(code=f"The Python code in {names}")
