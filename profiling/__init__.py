"""Measure, audit and rewrite an input pipeline."""

from typing import TYPE_CHECKING

from dsource.lazy import lazy_exports

if TYPE_CHECKING:
    from dsource.profiling.audit.checker import assert_sound, check
    from dsource.profiling.measure.profiler import profile
    from dsource.profiling.monitor.callback import StallMonitor
    from dsource.profiling.reports.audit import Audit
    from dsource.profiling.reports.finding import Finding
    from dsource.profiling.reports.loading import load_report
    from dsource.profiling.reports.profile import Profile
    from dsource.profiling.reports.tuning import Tuning
    from dsource.profiling.tuning.optimizer import optimize

__all__ = [
    "Audit",
    "Finding",
    "Profile",
    "StallMonitor",
    "Tuning",
    "assert_sound",
    "check",
    "load_report",
    "optimize",
    "profile",
]
__getattr__ = lazy_exports(
    __name__,
    {
        "Audit": "reports.audit",
        "Finding": "reports.finding",
        "Profile": "reports.profile",
        "StallMonitor": "monitor.callback",
        "Tuning": "reports.tuning",
        "assert_sound": "audit.checker",
        "check": "audit.checker",
        "load_report": "reports.loading",
        "optimize": "tuning.optimizer",
        "profile": "measure.profiler",
    },
)
