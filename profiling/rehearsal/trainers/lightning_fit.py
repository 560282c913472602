"""Lightning's `Trainer.fit`. Its passes over loaders are followed like any library's."""

import functools
import math
from typing import Any

from dsource.patches import Function, Patches
from dsource.profiling.rehearsal.record import Block
from dsource.profiling.rehearsal.rehearsal import Rehearsal
from dsource.profiling.rehearsal.trainers.epochs import EpochsWatcher

_VALIDATION = "Lightning's validation"


def watch(patches: Patches, rehearsal: Rehearsal) -> None:
    watcher = _Watcher(rehearsal)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        patches.wrap(f"{package}.trainer.trainer:Trainer.fit", watcher.fit)
        patches.wrap(f"{package}.trainer.call:_call_callback_hooks", watcher.call_hooks)
        patches.wrap(f"{package}.loops.evaluation_loop:_EvaluationLoop.run", watcher.evaluate)
        patches.wrap(f"{package}.loops.training_epoch_loop:_TrainingEpochLoop._should_check_val_fx", watcher.is_due)
        patches.wrap(f"{package}.callbacks.model_checkpoint:ModelCheckpoint.on_train_batch_end", watcher.checkpoint)


class _Watcher(EpochsWatcher):
    def fit(self, original: Any, /, *args: object, **kwargs: object) -> object:
        weights = [original.__self__, *args[:1], kwargs.get("model")]
        return self._run_training(functools.partial(original, *args, **kwargs), weights)

    def call_hooks(self, original: Function, /, trainer: Any, name: str, *args: object, **kwargs: object) -> object:
        if name in ("on_train_epoch_start", "on_train_epoch_end", "on_train_end") and self._rehearsal.is_watching():
            self._follow(trainer, name)
        return original(trainer, name, *args, **kwargs)

    def evaluate(self, original: Any, /, *args: object, **kwargs: object) -> object:
        if not self._rehearsal.is_watching():
            return original(*args, **kwargs)
        trainer = original.__self__.trainer
        block = Block(_VALIDATION, "validation")
        with self._rehearsal.inside(block):
            limit = trainer.limit_test_batches if trainer.testing else trainer.limit_val_batches
            if limit != 1.0 or isinstance(limit, int):
                original.__self__.setup_data()
                block.inner_length = _finite(max(original.__self__.max_batches, default=0))
            return original(*args, **kwargs)

    def is_due(self, original: Any, /, *args: object, **kwargs: object) -> bool:
        is_due, trainer = bool(original(*args, **kwargs)), original.__self__.trainer
        if not trainer.enable_validation or not self._rehearsal.is_watching():
            return is_due
        period = _finite(trainer.val_check_batch)
        if period:
            period *= trainer.check_val_every_n_epoch or 1
        return self._rehearsal.is_due(_VALIDATION, period, is_due)

    def checkpoint(self, original: Any, /, trainer: Any, *args: object, **kwargs: object) -> object:
        callback = original.__self__
        steps = getattr(callback, "_every_n_train_steps", 0)
        if not steps or not self._rehearsal.is_watching():
            return original(trainer, *args, **kwargs)
        block, batches = Block(id(callback)), steps * trainer.accumulate_grad_batches
        if not self._rehearsal.is_due(block.site, batches, trainer.global_step % steps == 0):
            return original(trainer, *args, **kwargs)
        with self._rehearsal.inside(block):
            callback._every_n_train_steps = 1
            try:
                return original(trainer, *args, **kwargs)
            finally:
                callback._every_n_train_steps = steps

    def _follow(self, trainer: Any, name: str) -> None:
        if self._epochs is None and name == "on_train_epoch_start":
            self._open_epochs(trainer)
        if self._epochs is None:
            return
        self._close_batches()  # Lightning never asks a loader for more than its length.
        if name == "on_train_end":
            self._timeline.end_rounds(self._epochs)
        elif name == "on_train_epoch_start" and not self._rehearsal.next_round(self._epochs):
            raise StopIteration  # The loop over the epochs takes this for its end.

    def _open_epochs(self, trainer: Any) -> None:
        early = self._timeline.loop
        if early and early.runner == "loader":  # A loader without a length is read ahead before the first epoch.
            self._rehearsal.close_loop(early)
        batches = _finite(trainer.num_training_batches)
        epochs = math.inf
        if trainer.max_epochs is not None and trainer.max_epochs >= 0:
            epochs = trainer.max_epochs - trainer.current_epoch
        if trainer.max_steps > 0:
            in_all = (trainer.max_steps - trainer.global_step) * trainer.accumulate_grad_batches
            batches = min(batches or in_all, in_all)
            epochs = min(epochs, in_all / batches)
        self._epochs = self._rehearsal.open_loop("Lightning's epochs", "trainer", _finite(epochs))
        self._epochs.inner_length = batches


def _finite(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None
