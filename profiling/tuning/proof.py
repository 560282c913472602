"""Proving a patch: one fresh process runs the original text and one the patched, and they are compared.

Both sides of the conversation are here. `prove` asks, and in each process `serve` answers.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Protocol

import psutil

from dsource.machine import memory_in_use, memory_limit
from dsource.modes import Mode
from dsource.profiling.tuning.observations import Observation, difference
from dsource.profiling.tuning.patcher import Script
from dsource.profiling.tuning.source.patch import Patch
from dsource.profiling.tuning.speeds import Speed, Timing, Trainer, measure_speeds

_LEAST_PATIENCE = 60.0


class NotProved(Exception):
    """The message says why, in a sentence."""


class WrongPatch(NotProved):
    """The original code ran, but the patched code failed or gave other data."""


class Subject(Protocol):
    """One mode of the data, of any library."""

    def observe(self, count: int | None) -> Observation: ...
    def time(self, seconds: float, trainer: Trainer | None) -> Timing: ...
    def present(self) -> set[tuple[str, object]]: ...
    def settle_order(self, given: list[object] | None) -> list[object]: ...


@dataclass(frozen=True)
class Proof:
    before: Speed
    after: Speed
    compared: dict[Mode, int]  # elements


def serve(
    connection: Connection,
    subject_of: Callable[[Mode], Subject | None],
    make_trainer: Callable[[], Trainer | None],
    reseed: Callable[[], None],
) -> None:
    """Answer until the other side hangs up. `subject_of` returns None for a mode that has no loader to tune."""
    subject_of, make_trainer = functools.cache(subject_of), functools.cache(make_trainer)
    with contextlib.suppress(EOFError):
        while True:
            question, mode, argument = connection.recv()
            subject = subject_of(mode)
            if subject is None:
                connection.send(None)
            elif question == "observe":
                reseed()  # Workers take over draws that the original makes here, so the two have drifted apart.
                connection.send(subject.observe(argument))
            elif question == "order":
                connection.send(subject.settle_order(argument))
            elif question == "present":
                connection.send(subject.present())
            elif question == "time":
                connection.send(subject.time(argument, None))
            else:
                connection.send(subject.time(argument, make_trainer()))


@dataclass(frozen=True)
class _Process:
    name: str
    connection: Connection
    patience: float
    failure: type[NotProved]

    def ask(self, question: str, mode: Mode, argument: object) -> object:
        try:
            with contextlib.suppress(BrokenPipeError):  # It may have left a message.
                self.connection.send((question, mode, argument))
            if not self.connection.poll(self.patience):
                raise self.failure(f"The {self.name} code gave no answer for {self.patience:.0f} s in a fresh process.")
            answer = self.connection.recv()
        except (EOFError, OSError):
            raise self.failure(f"The process that ran the {self.name} code ended early.") from None
        if isinstance(answer, str):
            raise self.failure(f"The {self.name} code failed in a fresh process. {answer}")
        return answer

    def observe(self, mode: Mode, count: int | None) -> Observation | None:
        answer = self.ask("observe", mode, count)
        return answer if isinstance(answer, Observation) else None

    def present(self, mode: Mode) -> set[tuple[str, object]] | None:
        answer = self.ask("present", mode, None)
        return answer if isinstance(answer, set) else None

    def time(self, mode: Mode, seconds: float, trainer: Trainer | None) -> Timing:
        answer = self.ask("train" if trainer else "time", mode, seconds)
        assert isinstance(answer, Timing)
        return answer


def prove(
    patch: Patch,
    script: Script,
    mode: Mode,
    *,
    trainer: Trainer | None,
    seconds: float,
    timeout: float,
    reorder: bool,
    only_caches: bool,
    wanted: Mapping[str, object],
) -> Proof:
    """Return the speeds without and with the patch, timed in turns for about `seconds`, or raise NotProved.

    `wanted` has the settings that the patch must give the loader.
    """
    patched = {**script.texts, **{change.file: change.after for change in patch.changes}}
    patience = max(_LEAST_PATIENCE, timeout) + 4 * script.load_seconds
    with _started(script, patched, mode, patience) as (old, new):
        _require_effect(wanted, old.present(mode), new.present(mode))
        compared = {}
        for each in dict.fromkeys([mode, Mode.TRAIN, Mode.EVAL]):
            # A sampler may count its epochs, and workers have by now read further in it than the original has.
            new.ask("order", each, old.ask("order", each, None))
            expected = old.observe(each, None)
            found = expected and new.observe(each, expected.count)
            if expected is None and each is not mode:
                continue
            if expected is None or found is None:
                raise NotProved("The code does not build the same loader in a fresh process.")
            fault = difference(expected, found, reorder=reorder)
            if fault:
                raise WrongPatch(
                    f"In a fresh process the patch {fault} in the {each} mode, unless your code makes other data on "
                    "each run, as from the clock."
                )
            compared[each] = len(expected.first)
        pipelines = [functools.partial(process.time, mode) for process in (old, new)]
        before, after = measure_speeds(pipelines, seconds, trainer, fills={1: 0} if only_caches else {})
    return Proof(before, after, compared)


def _require_effect(
    wanted: Mapping[str, object], old: set[tuple[str, object]] | None, new: set[tuple[str, object]] | None
) -> None:
    if old is None or new is None:
        raise NotProved("The code does not build the same loader in a fresh process.")
    for name, value in wanted.items():
        if (name, value) not in new:
            raise WrongPatch(
                f"With the patch, your command still does not give the loader `{name}={value}`. Something overrides "
                "it, such as an environment variable or a configuration, so set it there."
            )


@contextlib.contextmanager
def _started(script: Script, patched: Mapping[str, bytes], mode: Mode, patience: float) -> Iterator[list[_Process]]:
    if script.start is None:
        raise NotProved("A running notebook cannot be loaded again in a fresh process.")
    free = min(psutil.virtual_memory().available, memory_limit()[0] - memory_in_use())
    if 2 * script.load_bytes > free:
        raise NotProved("There is too little free memory to load your code twice more.")
    with contextlib.ExitStack() as stack:
        old = _Process("original", stack.enter_context(script.start(script.texts)), patience, NotProved)
        if script.watch.prepares_files:  # Both would write the same files, and read each other's half-written ones.
            old.present(mode)
        new = _Process("patched", stack.enter_context(script.start(patched)), patience, WrongPatch)
        yield [old, new]
