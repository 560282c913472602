"""Any result in the terminal."""

from rich.console import RenderableType

from dsource.profiling.render.audit_terminal import render_audit
from dsource.profiling.render.comparison_terminal import render_comparison
from dsource.profiling.render.profile_terminal import render_profile
from dsource.profiling.render.tuning_terminal import render_tuning
from dsource.profiling.reports.loading import Report


def render_report(report: Report) -> RenderableType:
    match report.kind:
        case "profile":
            return render_profile(report)
        case "tune":
            return render_tuning(report)
        case "check":
            return render_audit(report)
        case "compare":
            return render_comparison(report)
