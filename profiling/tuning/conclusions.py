"""Completing the search's report with what the proof of its patch, and a profile of the original, have shown."""

import dataclasses
import itertools
import math
from pathlib import Path

from dsource.cells import is_cell, place
from dsource.modes import Mode
from dsource.profiling.measure.waste import input_remedy
from dsource.profiling.reports.profile import Choke, Waste
from dsource.profiling.reports.tuning import Change, Edit, Paste
from dsource.profiling.results import Profile, Tuning
from dsource.profiling.tuning.changes import Results, rejection_of
from dsource.profiling.tuning.patcher import Patcher
from dsource.profiling.tuning.proof import NotProved, Proof, WrongPatch, prove
from dsource.profiling.tuning.reader import OUT_OF_TIME
from dsource.profiling.tuning.request import Request
from dsource.profiling.tuning.source.operations import Operation
from dsource.profiling.tuning.source.patch import Patch
from dsource.profiling.tuning.speeds import LEAST_GAIN, Trainer

_PROOF_SHARE, _LONGEST_PROOF = 0.12, 12.0
_NOTEBOOK = "dsource does not edit notebooks. Paste the code in place of that cell's."
_CAUSES = {
    "cpu": "It computes",
    "gil": "It runs Python code, which holds Python's lock",
    "io": "It waits",
    "overhead": "It handles many tiny elements",
}
# The title of the offer for each kind of waste, and the rewrites that already see to it.
_WASTES = {
    "epoch-start": ("Remove the pause at each epoch's start", {"persistent-workers", "shuffle-first", "cache"}),
    "recompile": ("Pad to a few lengths, so that the step compiles less often", set()),
    "padding": ("Compute on less padding", set()),
    "preprocessing": ("Take the preprocessing out of the model", set[str]()),
}


def with_patch(
    tuning: Tuning, results: Results, patcher: Patcher, request: Request, trainer: Trainer | None
) -> tuple[Tuning, Patch | None]:
    """Return the report with the patch's own diff and gain, and the patch. If it is not proved, the report says why."""
    script, may_retry = patcher.script, True
    while True:
        operations = list(itertools.chain(*results.operations[: len(tuning.changes)]))
        patch = patcher.patch(operations)
        if patch.has_cells:
            pastes = [Paste(file=each.file, code=each.after.decode(each.encoding)) for each in patch.changes]
            return dataclasses.replace(tuning, why_no_diff=_NOTEBOOK, paste=tuple(pastes)), None
        try:
            proof = prove(
                patch,
                script,
                request.mode,
                trainer=trainer,
                seconds=min(_LONGEST_PROOF, _PROOF_SHARE * request.duration),
                timeout=request.timeout,
                reorder=results.reorders,
                only_caches=all(change.rewrite.startswith("cache") for change in tuning.changes),
                wanted=_settings_of(operations),
            )
            return _proved(tuning, patch, proof, script.folder, reorders=results.reorders)
        except WrongPatch as error:
            # A small change that fails must not cost the largest, so that is tried once more without those after it.
            largest = max(tuning.changes, key=_best_gain)
            kept = largest if may_retry and largest is not tuning.changes[-1] else None
            while tuning.changes and tuning.changes[-1] is not kept:
                tuning = _without_last(tuning, str(error), is_offered=True)
            if kept is None:
                return tuning, None
            may_retry = False
        except NotProved as error:
            return dataclasses.replace(tuning, why_no_diff=str(error)), None


def _proved(tuning: Tuning, patch: Patch, proof: Proof, folder: Path, *, reorders: bool) -> tuple[Tuning, Patch | None]:
    gain, whole = proof.after.gains_over(proof.before)
    if not proof.after.beats(proof.before):
        reason = f"As a patch it gains nothing beyond noise ({whole or gain:.2f}×)."
        while tuning.changes:
            tuning = _without_last(tuning, reason)
        return tuning, None
    changes, notes = tuning.changes, tuning.notes
    if len(changes) == 1:
        changes = (dataclasses.replace(changes[0], gain=gain, end_to_end_gain=whole),)
    if patch.folder(folder) != folder.resolve():
        notes += (f"The diff's paths start at {patch.folder(folder)}, so run `git apply` there.",)
    proved = dataclasses.replace(
        tuning,
        before_ms=proof.before.input_ms,
        after_ms=proof.after.input_ms,
        gain=gain,
        end_to_end_gain=whole,
        changes=changes,
        verification=_verification(proof, reorders=reorders),
        diff=patch.diff_text(folder),
        notes=notes,
    )
    return proved, patch


def _settings_of(operations: list[Operation]) -> dict[str, object]:
    """Return the numbers and flags that the edits set. Of several for one name, it is the last."""
    values = {name: value for each in operations for name, value in getattr(each, "values", {}).items()}
    values.pop("deterministic", None)  # tf.data keeps it in another form, and no setting can override it.
    return {name: value for name, value in values.items() if isinstance(value, int)}


def _best_gain(change: Change) -> float:
    return max(change.gain, change.end_to_end_gain or 0)


def _without_last(tuning: Tuning, reason: str, *, is_offered: bool = False) -> Tuning:
    """Return the report with its last change dropped, or left to the user, and with that one's gain taken out."""
    *changes, last = tuning.changes
    gain = math.prod(change.gain for change in changes)
    tuning = dataclasses.replace(
        tuning,
        changes=tuple(changes),
        gain=gain,
        after_ms=tuning.before_ms and tuning.before_ms / gain,
        end_to_end_gain=tuning.end_to_end_gain and math.prod(change.end_to_end_gain or 1.0 for change in changes),
        verification=tuning.verification if changes else None,
    )
    if is_offered:
        return dataclasses.replace(tuning, offers=(dataclasses.replace(last, obstacle=reason), *tuning.offers))
    rejection = rejection_of(last.rewrite, last.title, reason, last.edits[0])
    return dataclasses.replace(tuning, rejected=(rejection, *tuning.rejected))


def _verification(proof: Proof, *, reorders: bool) -> str:
    same = "the same examples in another order" if reorders else "the same elements in the same order"
    counts = [f"{count} of {mode}" for mode, count in proof.compared.items()]
    if list(proof.compared) == [Mode.TRAIN]:
        counts = [str(proof.compared[Mode.TRAIN])]
    return (
        f"In a fresh process the patched code gave {same}, and what was random still was; checked on the first "
        f"{' and '.join(counts)}."
    )


def with_profile(tuning: Tuning, profile: Profile) -> Tuning:
    """Return the report with the profile's slow stage, and with an offer for each other waste that it has timed."""
    rewrites = {change.rewrite for change in (*tuning.changes, *tuning.offers)}
    wastes = [waste for waste in profile.waste if waste.kind in _WASTES and not _WASTES[waste.kind][1] & rewrites]
    notes = tuning.notes
    is_helped = any(_best_gain(change) >= LEAST_GAIN for change in (*tuning.changes, *tuning.offers))
    is_cut_short = OUT_OF_TIME in notes
    if profile.choke and not (is_helped or is_cut_short or wastes):
        notes += (_beyond_help(profile.choke),)
    offers = (*tuning.offers, *map(_offer, wastes))
    return dataclasses.replace(tuning, profile=profile, choke=profile.choke, offers=offers, notes=notes)


def _beyond_help(choke: Choke) -> str:
    line = input_remedy(choke).line
    where = f" at {place(line.file if is_cell(line.file) else Path(line.file).name, line.number)}" if line else ""
    return (
        f"No rewrite that is allowed here can help the slowest line{where}. {_CAUSES[choke.cause]}, and only doing "
        "less there would make the input faster."
    )


def _offer(waste: Waste) -> Change:
    return Change(
        rewrite=waste.kind,
        title=_WASTES[waste.kind][0],
        edits=(Edit(instruction=waste.fix, file=waste.file, line=waste.line, source=waste.source),),
        gain=1.0,
        end_to_end_gain=1 / max(0.01, 1 - waste.share),
        obstacle="It changes what the model is given or how it is built, which is yours to decide.",
    )
