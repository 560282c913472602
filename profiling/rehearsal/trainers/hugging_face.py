"""The `Trainer` of Transformers. Its passes over loaders are followed like any library's."""

import functools
import math
from typing import Any

from dsource.patches import Function, Patches
from dsource.profiling.rehearsal.record import Block, Loop, loops_in
from dsource.profiling.rehearsal.rehearsal import Rehearsal
from dsource.profiling.rehearsal.trainers.epochs import EpochsWatcher

_EVALUATION, _CHECKPOINT = "Trainer's evaluation", "Trainer's checkpoint"


def watch(patches: Patches, rehearsal: Rehearsal) -> None:
    watcher = _Watcher(rehearsal)
    patches.wrap("transformers.trainer:Trainer.train", watcher.train)
    patches.wrap("transformers.trainer:Trainer.evaluate", watcher.evaluate)
    patches.wrap("transformers.trainer:Trainer._save_checkpoint", watcher.save)
    patches.wrap("transformers.trainer_callback:CallbackHandler.call_event", watcher.call_event)


class _Watcher(EpochsWatcher):
    def train(self, original: Any, /, *args: object, **kwargs: object) -> object:
        return self._run_training(functools.partial(original, *args, **kwargs), original.__self__)

    def evaluate(self, original: Function, /, *args: object, **kwargs: object) -> object:
        line = self._rehearsal.sources.line_that_sets("eval_steps") if self._is_training else None
        return self._in_block(Block(_EVALUATION, "validation", line), original, *args, **kwargs)

    def save(self, original: Function, /, *args: object, **kwargs: object) -> object:
        line = self._rehearsal.sources.line_that_sets("save_steps", "save_strategy")
        return self._in_block(Block(_CHECKPOINT, "callback", line, "checkpoint"), original, *args, **kwargs)

    def call_event(
        self, original: Any, /, event: str, settings: Any, state: Any, *args: object, **kwargs: object
    ) -> Any:
        rehearsal = self._rehearsal
        if not rehearsal.is_watching():
            return original(event, settings, state, *args, **kwargs)
        if event == "on_epoch_begin":
            self._epochs = self._epochs or self._open_epochs(original.__self__.train_dataloader, settings, state)
            rehearsal.begin_round(self._epochs)
        elif event == "on_epoch_end" and self._epochs:
            self._close_batches()
        elif event == "on_train_end" and self._epochs:
            rehearsal.timeline.end_rounds(self._epochs)
        control = original(event, settings, state, *args, **kwargs)
        if event == "on_step_end" and self._epochs:
            self._after_step(self._epochs, settings, state, control)
        elif event == "on_epoch_end" and self._epochs and not rehearsal.wants_more(self._epochs):
            # It is only marked, since this epoch's evaluation and checkpoint are still to come.
            rehearsal.has_meddled = self._epochs.is_cut = control.should_training_stop = True
        return control

    @property
    def _is_training(self) -> bool:
        return self._epochs is not None and self._epochs.is_open

    def _open_epochs(self, loader: Any, settings: Any, state: Any) -> Loop:
        accumulated = settings.gradient_accumulation_steps
        steps = state.max_steps - state.global_step
        try:
            per_epoch = min(steps, math.ceil(len(loader) / accumulated))
        except TypeError:
            per_epoch = steps
        epochs = self._rehearsal.open_loop("Trainer's epochs", "trainer", steps / per_epoch)
        epochs.inner_length = per_epoch * accumulated
        return epochs

    def _after_step(self, epochs: Loop, settings: Any, state: Any, control: Any) -> None:
        if self._rehearsal.timeline.loop is epochs:
            # Trainer would go on asking a loader that was cut, once for each step that it has planned.
            control.should_epoch_stop |= any(loop.is_cut for loop in loops_in(epochs.rounds[-1]) if loop.trains)
            return
        if getattr(settings, "eval_strategy", None) == "steps":
            period = getattr(state, "eval_steps", settings.eval_steps)
            control.should_evaluate = self._rehearsal.is_due(_EVALUATION, period, bool(control.should_evaluate))
        if settings.save_strategy == "steps" and (period := getattr(state, "save_steps", settings.save_steps)):
            control.should_save = self._rehearsal.is_due(_CHECKPOINT, period, bool(control.should_save))

    def _in_block(self, block: Block, original: Function, /, *args: object, **kwargs: object) -> object:
        if not self._rehearsal.is_watching():
            return original(*args, **kwargs)
        with self._rehearsal.inside(block):
            return original(*args, **kwargs)
