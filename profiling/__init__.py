"""Measure, audit and rewrite an input pipeline."""

from typing import TYPE_CHECKING

from dsource.lazy import lazy_exports

if TYPE_CHECKING:
    from dsource.profiling.audit.checker import assert_sound, check
    from dsource.profiling.measure.profiler import profile
    from dsource.profiling.monitor.callback import StallMonitor
    from dsource.profiling.monitor.profiled_loader import ProfiledLoader
    from dsource.profiling.reports.record import Finding
    from dsource.profiling.results import Audit, Profile, Tuning, load_report
    from dsource.profiling.tuning.tuner import optimize

__all__ = [
    "Audit",
    "Finding",
    "Profile",
    "ProfiledLoader",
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
        "Audit": "results",
        "Finding": "reports.record",
        "Profile": "results",
        "ProfiledLoader": "monitor.profiled_loader",
        "StallMonitor": "monitor.callback",
        "Tuning": "results",
        "assert_sound": "audit.checker",
        "check": "audit.checker",
        "load_report": "results",
        "optimize": "tuning.tuner",
        "profile": "measure.profiler",
    },
)
