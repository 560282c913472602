"""Describing a rewrite as what the user would type, and where."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from dsource.explain import source_line
from dsource.profiling.reports.tuning import Edit
from dsource.profiling.tfdata.randomness import runs_python

if TYPE_CHECKING:
    from dsource.pipeline.tfdata.stage import Stage
    from dsource.profiling.tuning.plan import Step

THREAD_SAFETY = (
    "{code} is now called from several threads at once, so it must be thread-safe. The calls come in no fixed order, "
    "so a counter or a seeded random generator in it gives other values. If that matters, or it is not thread-safe, "
    "pass --no-parallel-python (in Python, parallel_python=False)."
)


def edit_at(step: Stage, instruction: str, code: str | None = None) -> Edit:
    if step.site is None:
        return Edit(instruction=f"At {named(step)}: {instruction}", code=code)
    return edit_line(step.site.file, step.site.line, instruction, code)


def edit_line(file: str, line: int, instruction: str, code: str | None = None) -> Edit:
    source = source_line(file, line)
    return Edit(instruction=instruction, code=code, file=file, line=line, source=source)


def named(step: Stage) -> str:
    """The call as the user would recognize it, such as `map(decode)`."""
    if step.site and step.site.called != step.kind:
        return f"{step.site.called}(...)"
    return f"{step.kind}({function_name(step, '...')})"


def function_name(step: Stage, otherwise: str) -> str:
    name = getattr(step, "function_name", step.function and step.function.name)
    return name if name and name.isidentifier() else otherwise


def located(step: Stage) -> str:
    return named(step) + (f" on line {step.site.line}" if step.site else "")


def last_typed(step: Step) -> Step:
    """The step itself or, if a rewrite added it, the user's step before it."""
    return next(earlier for earlier in step.chain() if not earlier.added)


def add_after(step: Step, code: str) -> Edit:
    typed = last_typed(step)
    where = f"Directly after {named(typed)}" if typed is step else f"After {named(typed)} and what was added to it"
    return edit_at(typed, f"{where}, add:", code)


def keywords(arguments: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in arguments.items()).replace("=-1", "=tf.data.AUTOTUNE")


def thread_safety(steps: Sequence[Step]) -> str | None:
    names = " and ".join(located(step) for step in steps if runs_python(step))
    return THREAD_SAFETY.format(code=f"The Python code in {names}") if names else None
