"""Keras' `fit`, `evaluate` and `predict`, on every backend. They fetch where no tap can stand."""

import contextlib
import inspect
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import GeneratorType
from typing import Any

import numpy as np

from dsource import keras_compat, nest
from dsource.keras_compat import EpochSteps
from dsource.nest import Element
from dsource.patches import Function, Patches
from dsource.pipeline.python.batches import RegeneratedBatches
from dsource.profiling.measure.slow_modes import switches_on
from dsource.profiling.rehearsal.iterables import restartable
from dsource.profiling.rehearsal.record import Block, KerasFit, Loop
from dsource.profiling.rehearsal.rehearsal import Rehearsal
from dsource.profiling.rehearsal.taps import count_rest
from dsource.usercode import frames_from

# A call with no more batches than this, inside a loop of the user's, is one step of that loop.
_SMALL_CALL = 2
_MOST_REPLAYED = 256
_VALIDATION, _CHECKPOINT = "Keras' validation", "Keras' checkpoint"


@dataclass
class _Call:
    """A running call of `fit`, `evaluate` or `predict`."""

    fit: KerasFit | None = None
    block: Block | None = None
    epochs: Loop | None = None
    batches: Loop | None = None
    is_small: bool = False


def watch(patches: Patches, rehearsal: Rehearsal) -> None:
    watcher = _Watcher(rehearsal)
    patches.wrap("keras:Model.fit", watcher.fit)
    patches.wrap("keras:Model.evaluate", watcher.evaluate)
    patches.wrap("keras:Model.predict", watcher.predict)
    patches.wrap("keras:callbacks.CallbackList.on_epoch_begin", watcher.on_epoch_begin)
    patches.wrap("keras:callbacks.CallbackList.on_epoch_end", watcher.on_epoch_end)
    for name in ("on_train_end", "on_test_end", "on_predict_end"):
        patches.wrap(f"keras:callbacks.CallbackList.{name}", watcher.on_end)
    patches.wrap(keras_compat.SHOULD_VALIDATE, watcher.should_validate)
    patches.wrap(keras_compat.SHOULD_SAVE_ON_BATCH, watcher.should_save)
    patches.wrap(keras_compat.SAVE_CHECKPOINT, watcher.save)
    patches.when_imported("keras", lambda _: keras_compat.intercept_all_epochs(patches.set, watcher.epoch))


class _Watcher:
    def __init__(self, rehearsal: Rehearsal) -> None:
        self._rehearsal, self._timeline = rehearsal, rehearsal.timeline
        self._calls: list[_Call] = []

    def fit(self, original: Any, /, *args: object, **kwargs: object) -> object:
        if not self._rehearsal.is_watching():
            return original(*args, **kwargs)
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        noted = dict(given)
        for name in ("x", "validation_data"):
            if isinstance(given.get(name), GeneratorType):
                given[name], noted[name] = _used_and_spare(given[name])
        call = _Call(KerasFit(original.__self__, noted))
        self._rehearsal.before_training(original.__self__)
        for data in filter(lambda data: data is not None, map(given.get, ("x", "validation_data"))):
            self._rehearsal.host.before_reading(data)
        if self._rehearsal.plan.stops_at_step_of == len(self._rehearsal.facts):
            self._open_batches(call, None)
        with self._running(call):
            try:
                history = original(**given)
            except Exception as error:
                self._fail(call, error)
                raise
        if call.epochs:
            self._rehearsal.close_loop(call.epochs)
        return history

    def evaluate(self, original: Function, /, *args: object, **kwargs: object) -> object:
        if not self._rehearsal.is_watching():
            return original(*args, **kwargs)
        self._close_batches()
        with self._running(_Call(block=Block(_VALIDATION, "validation"))) as call:
            if self._calls[-2:-1] and self._calls[-2].epochs:
                self._enter_block(call)
            return original(*args, **kwargs)

    def predict(self, original: Function, /, *args: object, **kwargs: object) -> object:
        if not self._rehearsal.is_watching():
            return original(*args, **kwargs)
        with self._running(_Call()) as call:
            outputs = original(*args, **kwargs)
        if call.batches is None or not call.batches.is_cut:
            return outputs
        return _to_full_length(outputs, args[0] if args else kwargs["x"], call.batches)

    def on_epoch_begin(self, original: Any, /, epoch: int, *args: object, **kwargs: object) -> None:
        call = self._call
        if call and call.fit and not call.is_small:
            planned = getattr(original.__self__, "params", None) or {}
            epochs = (planned.get("epochs") or call.fit.arguments.get("epochs", 1)) - epoch
            if call.epochs is None and self._is_small(epochs * (planned.get("steps") or math.inf)):
                self._step_in_users_loop(call)
            else:
                call.epochs = call.epochs or self._rehearsal.open_loop("Keras' epochs", "trainer", epochs)
                self._rehearsal.begin_round(call.epochs)
        original(epoch, *args, **kwargs)

    def on_epoch_end(self, original: Function, /, *args: object, **kwargs: object) -> None:
        self._close_batches()
        original(*args, **kwargs)
        call = self._call
        if call and call.fit and call.epochs and not self._rehearsal.wants_more(call.epochs):
            self._rehearsal.cut(call.epochs)
            call.fit.model.stop_training = True

    def on_end(self, original: Function, /, *args: object, **kwargs: object) -> None:
        self._close_batches()
        call = self._call
        if call and call.epochs:
            self._timeline.end_rounds(call.epochs)
        original(*args, **kwargs)

    def should_validate(self, original: Function, /, epoch: int, frequency: object) -> object:
        self._close_batches()
        call = self._call
        if call and call.epochs and isinstance(frequency, int) and frequency > 1:
            return self._rehearsal.is_due(_VALIDATION, frequency, epoch + 1)
        return original(epoch, frequency)

    def should_save(self, original: Any, /, batch: int) -> bool:
        is_due, frequency = bool(original(batch)), original.__self__.save_freq
        if self._call and isinstance(frequency, int):
            return self._rehearsal.is_due((_CHECKPOINT, id(original.__self__)), frequency, is_due)
        return is_due

    def save(self, original: Any, /, *args: object, **kwargs: object) -> object:
        if not self._call:
            return original(*args, **kwargs)
        with self._rehearsal.inside(Block((_CHECKPOINT, id(original.__self__)))):
            return original(*args, **kwargs)

    def epoch(self, steps: EpochSteps, length: int | None, end_epoch: Callable[[], None]) -> EpochSteps:
        """Yield the steps of one pass until the rehearsal has seen enough."""
        rehearsal, call = self._rehearsal, self._call
        if call is None or call.is_small or not _is_read_by_loop() or (not call.fit and self._is_small(length)):
            yield from steps
            return
        loop = self._open_batches(call, length)
        source: list[Iterator[Element]] = []

        def count(seconds: float) -> int | None:
            is_spare = not isinstance(call.fit and call.fit.arguments.get("x"), itertools.chain)
            left = count_rest(source[0], seconds) if seconds and is_spare else None
            return None if left is None else len(loop.rounds) + left

        while rehearsal.next_round(loop, count):
            try:
                step = rehearsal.fetch_with(lambda: next(steps))
            except StopIteration:
                if loop.is_open:
                    self._timeline.run_out(loop)
                break
            source[:] = step[-1:]
            yield step
        rehearsal.close_loop(loop)
        if loop.is_cut:
            end_epoch()

    @property
    def _call(self) -> _Call | None:
        return self._calls[-1] if self._calls and self._rehearsal.is_watching() else None

    @contextlib.contextmanager
    def _running(self, call: _Call) -> Iterator[_Call]:
        self._calls.append(call)
        self._rehearsal.claims += 1
        try:
            yield call
        finally:
            self._close_batches()
            self._rehearsal.claims -= 1
            self._calls.pop()
            if call.block:
                self._rehearsal.leave_block(call.block)

    def _enter_block(self, call: _Call) -> None:
        if call.block and call.block not in self._timeline.open:
            self._rehearsal.enter_block(call.block)

    def _open_batches(self, call: _Call, length: int | None) -> Loop:
        self._close_batches()
        self._enter_block(call)
        call.batches = loop = self._rehearsal.open_loop(("Keras' batches", bool(call.fit)), "trainer", length)
        loop.calls_model, loop.keras_fit = True, call.fit
        if call.fit:
            self._rehearsal.note_training(loop).switches = switches_on()
        return loop

    def _close_batches(self) -> None:
        """Keras leaves a pass of unknown length by an exception, without a word to its iterator."""
        call = self._call
        if call and call.batches:
            self._rehearsal.close_loop(call.batches)

    def _is_small(self, batches: float | None) -> bool:
        loop = self._timeline.loop
        return loop is not None and loop.runner == "user" and (batches or math.inf) <= _SMALL_CALL

    def _step_in_users_loop(self, call: _Call) -> None:
        loop = self._timeline.loop
        assert loop
        call.is_small, loop.keras_fit = True, call.fit
        if not loop.steps:
            self._rehearsal.roles.learn_step(frames_from(inspect.currentframe()), is_traced=False)
            self._rehearsal.note_training(loop)

    def _fail(self, call: _Call, error: Exception) -> None:
        """The data of a `fit` that fails can still be looked at."""
        if not self._rehearsal.is_watching() or call.is_small:
            return
        loop = call.batches if call.batches and call.batches.is_open else call.epochs
        if call.batches is None:
            loop = self._open_batches(call, None)
        if loop:
            self._rehearsal.close_loop(loop, error)
        if call.epochs:
            self._rehearsal.close_loop(call.epochs, error)


def _is_read_by_loop() -> bool:
    """Keras also starts a pass just to look at one batch."""
    names = (frame.f_code.co_name for frame in itertools.islice(frames_from(inspect.currentframe()), 8))
    return not any(name.endswith("symbolic_build") for name in names)


def _used_and_spare(generator: GeneratorType) -> tuple[object, object]:
    """Return the generator for `fit` to read, and what gives the same batches to dsource afterwards."""
    make_again = restartable(generator)
    if callable(make_again):
        return generator, RegeneratedBatches(make_again, first=make_again())
    read: list[Element] = []

    def remembered() -> Iterator[Element]:
        for batch in generator:
            if len(read) < _MOST_REPLAYED:
                read.append(batch)
            yield batch

    return remembered(), itertools.chain(read, generator)


def _to_full_length(outputs: Element, inputs: Element, batches: Loop) -> Element:
    """Repeat the predictions of a pass that was cut, so that the code which compares them with the labels can go on."""
    if keras_compat.are_arrays(inputs):
        rows = len(nest.flatten(inputs)[0])
    else:
        rows = int(len(nest.flatten(outputs)[0]) / len(batches.rounds) * (batches.length or len(batches.rounds)))
        rows = getattr(inputs, "samples", rows)  # A flow of ImageDataGenerator knows.
    return nest.map_structure(lambda output: output[np.arange(rows) % len(output)], outputs)
