"""The faults that a stage tree shows without any data being read."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dsource.profiling.audit import checks  # noqa: F401
from dsource.profiling.audit.registry import TREE_CHECKS
from dsource.profiling.reports.record import Finding

if TYPE_CHECKING:
    from dsource.pipeline.tfdata.stage import Stage


def structural_findings(root: Stage, mode: str) -> tuple[Finding, ...]:
    return tuple(fault.finding(code) for code, find in TREE_CHECKS.items() for fault in find(root, str(mode)))
