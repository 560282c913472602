"""Measure, audit and rewrite an input pipeline."""

from typing import TYPE_CHECKING

from dsource.lazy import lazy_exports

if TYPE_CHECKING:
    from dsource.profiling.measure.profiler import profile
    from dsource.profiling.monitor.callback import StallMonitor
    from dsource.profiling.reports.finding import Finding
    from dsource.profiling.reports.profile import Profile

__all__ = [
    "Finding",
    "Profile",
    "StallMonitor",
    "profile",
]
__getattr__ = lazy_exports(
    __name__,
    {
        "Finding": "reports.finding",
        "Profile": "reports.profile",
        "StallMonitor": "monitor.callback",
        "profile": "measure.profiler",
    },
)
