"""The faults that a pipeline's graph shows without any data being read."""

from dsource.elements import is_tf_dataset
from dsource.pipeline.stage import Stage
from dsource.profiling.audit import checks  # noqa: F401
from dsource.profiling.audit.pipeline import Pipeline
from dsource.profiling.audit.registry import GRAPH_CHECKS
from dsource.profiling.reports.record import Finding


def structural_findings(root: Stage, mode: str) -> tuple[Finding, ...]:
    pipeline = Pipeline(root)
    if is_tf_dataset(root.dataset):
        from dsource.profiling.audit.tfdata.graph import TfGraph

        pipeline = TfGraph(root)
    findings = []
    for code, find in GRAPH_CHECKS.items():
        findings += [fault.finding(code) for fault in find(pipeline, str(mode))]
    return tuple(findings)
