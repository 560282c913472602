"""From tf.data's nodes to the stages that the user wrote: one for each call."""

import dataclasses

from dsource.explain import source_line
from dsource.pipeline.tfdata.stage import TfStage
from dsource.profiling.probes.tfdata.advice import advise
from dsource.profiling.probes.tfdata.costs import Cost
from dsource.profiling.probes.tfdata.stand_in import is_scaffold
from dsource.profiling.reports.profile import Choke, Part, StageReport

_PUBLIC_NAMES = {"generator": "from_generator", "tfrecord": "TFRecordDataset"}


def report_stages(root: TfStage, costs: dict[TfStage, Cost]) -> tuple[tuple[StageReport, ...], Choke | None]:
    """Return a report for each of the user's calls, and the one with the highest load."""
    groups = _group_by_call(root)
    read_by: dict[TfStage, int] = {}
    for number, group in enumerate(groups):
        for member in group:
            read_by |= dict.fromkeys(member.feeders, number)
    outer = set(root.walk())
    reports = []
    for number, group in enumerate(groups):
        report = _named(group, number, read_by.get(group[-1]), inner=group[-1] not in outer)
        reports.append(_with_totals(report, [costs[member] for member in group if member in costs]))
    if not costs:
        return tuple(reports), None
    worst = max((report for report in reports if report.load_ms is not None), key=lambda report: report.load_ms or 0)
    seen = {member: costs[member] for member in groups[worst.id] if member in costs}
    node = max(seen, key=lambda member: seen[member].load_ms)
    advice = advise(root, node, seen[node], called=worst.stage)
    return tuple(reports), Choke.at(worst, seen[node].cause, seen[node].parts or _node_parts(seen), advice)


def _group_by_call(root: TfStage) -> list[list[TfStage]]:
    """Return the nodes in the order that data flows, with those that one call built together."""
    leader = {root: root}
    for stage in reversed(list(root.walk(inner=True))):
        for feeder in stage.feeders:
            leader[feeder] = leader[stage] if _is_one_call(stage, feeder) else feeder
    groups: dict[TfStage, list[TfStage]] = {}
    for stage in root.walk(inner=True):
        groups[leader[stage]] = [*groups.pop(leader[stage], []), stage]
    return list(groups.values())


def _is_one_call(stage: TfStage, feeder: TfStage) -> bool:
    # dsource's own nodes, on either side of a store, count as that store.
    if feeder.kind == "variant" or all(is_scaffold(node) or node.traits.stores for node in (stage, feeder)):
        return True
    if feeder.site is None:
        return _wraps_a_source(stage)
    return feeder.site == stage.site


def _wraps_a_source(stage: TfStage) -> bool:
    """Return whether it is the flat_map that TensorFlow's readers and `from_generator` put around their source."""
    module = getattr(stage.function and stage.function.python, "__module__", None) or ""
    return stage.inner is not None and module.startswith("tensorflow.")


def _named(group: list[TfStage], number: int, feeds: int | None, *, inner: bool) -> StageReport:
    stage = [member for member in group if not is_scaffold(member)][-1]
    site, name = stage.site, stage.kind
    if site and site.called != "apply":
        name = site.called
    elif stage.inner and _wraps_a_source(stage):
        name = stage.inner.kind
    report = StageReport(id=number, feeds=feeds, inner=inner, stage=_PUBLIC_NAMES.get(name, name))
    if stage.function and name == stage.kind:
        report = dataclasses.replace(report, function=stage.function.name)
    if site and site.is_users:
        report = dataclasses.replace(report, file=site.file, line=site.line, source=source_line(site.file, site.line))
    return report


def _with_totals(report: StageReport, costs: list[Cost]) -> StageReport:
    if not costs:
        return report
    return dataclasses.replace(
        report,
        own_ms=sum(cost.own_ms for cost in costs),
        load_ms=sum(cost.load_ms for cost in costs),
        parallelism=max(costs, key=lambda cost: cost.own_ms).parallelism,
        elements=costs[-1].elements,
        bytes=costs[-1].bytes,
    )


def _node_parts(costs: dict[TfStage, Cost]) -> tuple[Part, ...]:
    """Return the costliest nodes of one call, if it built several."""
    times = sorted(((cost.own_ms, node.kind) for node, cost in costs.items() if not is_scaffold(node)), reverse=True)
    total = sum(ms for ms, _ in times)
    if len(times) < 2 or not total:
        return ()
    return tuple(Part(kind="stage", name=kind, share=ms / total) for ms, kind in times[:3])
