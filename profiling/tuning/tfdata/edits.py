"""A rewrite as operations on the user's source, each with what the user would type, and where."""

from collections.abc import Mapping, Sequence

from dsource.pipeline.construction import real_name
from dsource.pipeline.tfdata.stage import TfStage
from dsource.profiling.reports.tuning import Edit
from dsource.profiling.tuning.changes import edit_line, keywords
from dsource.profiling.tuning.source.operations import Added, Anchor, Call, Insert, Move, SetArguments
from dsource.profiling.tuning.tfdata.plan import PlanStage, is_typed_by_user
from dsource.usercode import is_users_file

_POSITIONAL = {
    "map": ("map_func", "num_parallel_calls", "deterministic"),
    "interleave": ("map_func", "cycle_length", "block_length", "num_parallel_calls", "deterministic"),
    "shuffle": ("buffer_size",),
}


def anchor(stage: TfStage) -> Anchor:
    """Return the user's call that built the stage, or the one that an earlier operation has added."""
    if isinstance(stage, PlanStage) and stage.added:
        return Added(stage.key)
    site = stage.site
    # A ready-made source's stages are given the line that made the source, where no Dataset is at hand.
    if site is None or not is_users_file(site.file) or (site.library == "dsource" and site.end is None):
        return None
    return Call(real_name(site.file), site.line, site.called, site.end)


def at(stage: TfStage, instruction: str, code: str | None = None) -> Edit:
    if stage.site is None or not stage.site.is_users:
        return Edit(instruction=f"At {stage.label}: {instruction}", code=code)
    return edit_line(stage.site.file, stage.site.line, instruction, code)


def pass_to(stage: TfStage, arguments: Mapping[str, object], kind: str | None = None) -> SetArguments:
    return SetArguments(
        call=anchor(stage),
        words=at(stage, f"Pass to {stage.label}:", keywords(arguments)),
        values={name: "tf.data.AUTOTUNE" if value == -1 else value for name, value in arguments.items()},
        positional=_POSITIONAL[kind or stage.kind],
        present=stage.arguments,
    )


def add_after(stage: PlanStage, code: str, last: PlanStage, plan: PlanStage | None = None) -> Insert:
    """Return the insertion of `code`, which ends with the stage `last`.

    A library's call may return more than the data set, so with the `plan` it goes before the user's next call.
    """
    typed = next(earlier for earlier in stage.chain() if not earlier.added)
    words = at(typed, f"Directly after {typed.label}, add:", code)
    if stage.added:
        words = at(typed, f"After {typed.label} and what was added to it, add:", code)
    place = stage
    if plan and not stage.added and stage.site and stage.site.library != "tensorflow":
        readers = [reader for reader in plan.readers(stage) if len(reader.inputs) == 1 and is_typed_by_user(reader)]
        place = next((reader for reader in readers if anchor(reader)), stage)
    stores = tuple(map(anchor, stage.stages())) if ".cache()" in code else ()
    return Insert(
        call=anchor(place),
        words=words,
        suits_any_pipeline=last.traits.is_transparent and not stores,
        code=code,
        key=last.key,
        is_before=place is not stage,
        stores=stores,
    )


def move(stage: PlanStage, across: Sequence[PlanStage], instruction: str, *, is_ahead: bool) -> Move:
    """Return the move to before the first of `across`, or to after the last."""
    return Move(
        call=anchor(stage),
        words=at(stage, instruction),
        to=anchor(across[0] if is_ahead else across[-1]),
        is_ahead=is_ahead,
        across=tuple(map(anchor, across)),
        keeps_length=stage.kind == "map",
    )
