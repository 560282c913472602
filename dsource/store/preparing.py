"""`prepare`: reading each mode of any finite data once, into a store."""

import contextlib
import errno
import functools
import os
import time
import warnings
from collections.abc import Collection
from pathlib import Path

from tqdm import tqdm

from dsource import elements
from dsource.errors import DsourceError, MissingModeError
from dsource.explain import summary
from dsource.inputs import Source, as_source, open_inputs
from dsource.modes import Mode
from dsource.reading import pulse, working
from dsource.store.draft import Draft, check_output, draft_folder
from dsource.store.format import Facts, Manifest, Origin, Split
from dsource.store.origin import origin_of, users_files, watching_files
from dsource.store.readings import OwnReading, Provenance, Reading, reading_of
from dsource.store.repeatable import UnfitError

_SPLIT_OF = {Mode.TRAIN: "train", Mode.EVAL: "val", Mode.INFER: "unlabeled"}
_BYTES_BETWEEN_CHECKS = 2**25


def prepare(
    data: object,
    path: str | os.PathLike[str],
    *,
    described: tuple[str, dict[str, str]] | None = None,
    files: Collection[str] = (),
    started: float | None = None,
    timeout: float | None = None,
) -> Path:
    """Write a store to the folder `path`, and return that.

    Args:
        described: The target and the options that a command line gave.
        files: Those that the user's code has read to make `data`.
        started: When it began to, by `time.time`.
        timeout: The longest to wait for one element.
    """
    output, source = Path(path).expanduser().resolve(), as_source(data)
    check_output(output)
    since = started or time.time()
    with watching_files() as opened, contextlib.ExitStack() as stack:
        readings = _open_modes(source, stack, timeout)
        known = [reading.provenance for reading in readings.values()]
        first = known[0] or Provenance(Facts(), type(source).__name__)
        facts = first.facts if all(known) else Facts()
        own_files = {file for reading in readings.values() for file in reading.files}
        if any(file.startswith(f"{output}{os.sep}") for file in own_files):
            raise DsourceError(f"{output} holds the data that is to be read. Give another folder.")

        @functools.lru_cache(1)
        def origin_after(count: int) -> Origin:
            others = [
                file for file in users_files([*files, *opened] if count else files, since) if _is_outside(file, output)
            ]
            return origin_of(*described or (first.target, first.options), own_files.union(others), first.root)

        draft = Draft(output, lambda: origin_after(0 if all(known) else len(opened)))
        try:
            splits = {split: _write(split, readings, draft) for split in readings}
            draft.put_in_place(lambda origin: Manifest(splits=splits, facts=facts, origin=origin))
        except UnfitError:
            draft.discard()
            raise
        except BaseException as error:
            advice = "Make room, and run this again to go on." if draft.leave() else "Choose another disk."
            if isinstance(error, OSError) and error.errno == errno.ENOSPC:
                raise DsourceError(f"The disk of {output} is full. {advice}") from None
            raise
    return output


def _open_modes(source: Source, stack: contextlib.ExitStack, timeout: float | None) -> dict[str, Reading]:
    """Return the reading for each split of the store. One that two modes share is stored once."""
    readings: dict[str, Reading] = {}
    stored = set()
    for mode in Mode:
        try:
            inputs = stack.enter_context(open_inputs(source, mode, timeout=timeout))
            reading = reading_of(inputs)
        except MissingModeError:
            continue
        except Exception as error:
            if mode is not Mode.INFER or not readings:
                raise
            # Code that only trains and evaluates seldom says that it has no such mode.
            warnings.warn(f"The store has no infer mode of its own. {summary(error)}", stacklevel=1)
            continue
        split = _SPLIT_OF[mode]
        if isinstance(reading, OwnReading):
            if (id(inputs.source), reading.split) in stored:
                continue
            stored.add((id(inputs.source), reading.split))
            if inputs.source_mode is mode:
                split = reading.split
        readings.setdefault(split, reading)
    if not readings:
        raise MissingModeError("There is no data in any mode.")
    return readings


def _write(split: str, readings: dict[str, Reading], draft: Draft) -> Split:
    reading, names = readings[split], list(readings)
    later_examples = sum(readings[name].length or 0 for name in names[names.index(split) + 1 :])
    writer = draft.writer(split, reading.signature, reading.pixels)
    bar = tqdm(desc=f"Preparing {split}", total=reading.length, initial=writer.state.length, leave=False, disable=None)

    def append_all() -> None:
        next_check = 0
        for batch in reading.batches(writer.state.length):
            with working():
                writer.append(batch)
                if writer.size >= next_check:
                    remaining = max(0, (reading.length or 0) - writer.state.length) + later_examples
                    draft.check_space(remaining * writer.size / writer.state.length)
                    next_check = writer.size + _BYTES_BETWEEN_CHECKS
                draft.save_now_and_then()
            bar.update(writer.state.length - bar.n)
            pulse()

    with bar:
        if isinstance(reading, OwnReading):
            append_all()
        else:
            reading.inputs.run(append_all)
    if not writer.state.length:
        raise elements.empty_error()
    reading.check()
    return writer.finish(reading.specs, reading.ids)


def _is_outside(file: str, output: Path) -> bool:
    return not file.startswith((f"{output}{os.sep}", f"{draft_folder(output)}{os.sep}"))
