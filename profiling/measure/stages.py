"""From tf.data's nodes to the stages that the user wrote: one for each call."""

from typing import Any

from dsource.explain import source_line
from dsource.pipeline.tfdata.stage import Stage
from dsource.profiling.measure.advice import advise
from dsource.profiling.probes.costs import Cost
from dsource.profiling.probes.steady import is_scaffold
from dsource.profiling.reports.profile import Choke, Part, StageReport


def report_stages(root: Stage, costs: dict[Stage, Cost]) -> tuple[tuple[StageReport, ...], Choke | None]:
    groups = _groups(root)
    number = {member: index for index, group in enumerate(groups) for member in group}
    readers = {feeder: stage for stage in number for feeder in (*stage.inputs, stage.inner) if feeder}
    outer = set(root.walk())
    reports = tuple(
        StageReport(
            id=index,
            feeds=number.get(readers.get(group[-1])),  # type: ignore[arg-type]
            inner=group[-1] not in outer,
            **_identity(group),
            **_totals(group, costs),
        )
        for index, group in enumerate(groups)
    )
    if not costs:
        return reports, None
    worst = max((report for report in reports if report.load_ms is not None), key=lambda report: report.load_ms or 0)
    group = groups[worst.id]
    node = max((member for member in group if member in costs), key=lambda member: costs[member].load_ms)
    cost = costs[node]
    choke = Choke(
        **_identity(group),
        cause=cost.cause,
        stage_id=worst.id,
        parts=cost.parts or _node_parts(group, costs),
        advice=advise(root, node, cost, called=worst.stage),
    )
    return reports, choke


def _groups(root: Stage) -> list[list[Stage]]:
    """Nodes in the order that data flows, with those that one call built together."""
    leader = {root: root}
    for stage in reversed(list(root.walk(inner=True))):
        for feeder in (*stage.inputs, *filter(None, [stage.inner])):
            same_call = feeder.site == stage.site and feeder.site is not None
            unnamed = feeder.kind == "variant" or (feeder.site is None and _built_by_library(stage))
            # dsource's own nodes, on either side of a cache, count as that cache.
            own = all(is_scaffold(node) or node.kind == "cache" for node in (stage, feeder))
            leader[feeder] = leader[stage] if same_call or unnamed or own else feeder
    groups: dict[Stage, list[Stage]] = {}
    for stage in root.walk(inner=True):
        groups[leader[stage]] = [*groups.pop(leader[stage], []), stage]
    return list(groups.values())


def _built_by_library(stage: Stage) -> bool:
    """For a data set without call sites: TensorFlow's readers and `from_generator` wrap their source in a flat_map."""
    module = getattr(stage.function and stage.function.python, "__module__", None) or ""
    return stage.inner is not None and module.startswith("tensorflow.")


def _identity(group: list[Stage]) -> dict[str, Any]:
    nodes = [stage for stage in group if not is_scaffold(stage)]
    stage = nodes[-1]
    site = stage.site
    name = stage.inner.kind if stage.inner and _built_by_library(stage) else stage.kind
    if site and site.called != "apply":
        name = site.called
    file, line = (site.file, site.line) if site else (None, None)
    function = stage.function.name if stage.function and name == stage.kind else None
    name = {"generator": "from_generator", "tfrecord": "TFRecordDataset"}.get(name, name)
    return {"stage": name, "function": function, "file": file, "line": line, "source": source_line(file, line)}


def _totals(group: list[Stage], costs: dict[Stage, Cost]) -> dict[str, Any]:
    seen = [costs[member] for member in group if member in costs]
    if not seen:
        return {}
    return {
        "own_ms": sum(cost.own_ms for cost in seen),
        "load_ms": sum(cost.load_ms for cost in seen),
        "parallelism": max(seen, key=lambda cost: cost.own_ms).parallelism,
        "elements": seen[-1].elements,
        "bytes": seen[-1].bytes,
    }


def _node_parts(group: list[Stage], costs: dict[Stage, Cost]) -> tuple[Part, ...]:
    seen = [member for member in group if member in costs and not is_scaffold(member)]
    seen.sort(key=lambda member: -costs[member].own_ms)
    total = sum(costs[member].own_ms for member in seen)
    if len(seen) < 2 or not total:
        return ()
    return tuple(Part(kind="stage", name=member.kind, share=costs[member].own_ms / total) for member in seen[:3])
