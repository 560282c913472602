"""`optimize`: the search, for those who want the faster data set and no report."""

import logging
import time
from typing import Any

from dsource import elements
from dsource.errors import DsourceError
from dsource.inputs import checked_batch_size
from dsource.modes import Mode
from dsource.pipeline.python.batches import PyDatasetBatches, RegeneratedBatches
from dsource.profiling.consumers.waiting import WaitingConsumer
from dsource.profiling.measure.pipeline import open_pipeline
from dsource.profiling.tuning.reader import Reader
from dsource.profiling.tuning.settings import DEFAULT_DURATION, DEFAULT_TIMEOUT, Settings, to_bytes
from dsource.profiling.tuning.trainer import Trainer
from dsource.profiling.tuning.workers import CAVEAT, Workers, best_workers
from dsource.units import to_seconds

_log = logging.getLogger("dsource")
# Of the time allowed, what is kept for building the result and for a read that ends late.
MARGIN = 0.04


def optimize(
    data: Any,
    *,
    epochs: int = 1,
    batch_size: int | None = None,
    mode: Mode | str = "train",
    step_time: float | str | None = None,
    memory_budget: float | str | None = None,
    parallel_python: bool = True,
    reorder: bool = False,
    cache_python: bool = False,
    duration: float | str = DEFAULT_DURATION,
    timeout: float | str = DEFAULT_TIMEOUT,
) -> Any:
    """A faster `tf.data.Dataset` with the same elements in the same order, or the original if nothing wins.

    `data` is a source, a data set, or a function that builds one. Each rewrite is timed, and checked on a sample.
    Random stages stay random, and nothing in the result is cached yet. A Keras PyDataset comes back as a copy with
    more workers, and other Python data as it is.

    A cache is tried if `epochs` is above 1 and it fits `memory_budget` (bytes, or text such as "4GB"; by default a
    quarter of the free memory). With `step_time`, a final prefetch is timed beside a step of that length. Python code
    may be run on several threads, so it must be thread-safe unless `parallel_python` is False. `reorder` allows fixes
    that change the order, and `cache_python` states that the Python code gives the same result in every epoch.

    The search ends within `duration`. It fails if no batch arrives for `timeout`.
    """
    settings = Settings(
        epochs=epochs,
        memory_budget=to_bytes(memory_budget),
        parallel_python=parallel_python,
        reorder=reorder,
        cache_python=cache_python,
    )
    trainer = None if step_time is None else waiting_trainer(to_seconds(step_time))
    seconds, timeout = to_seconds(duration), to_seconds(timeout)
    deadline = time.monotonic() + (1 - MARGIN) * seconds
    pipeline = open_pipeline(data, Mode(mode), checked_batch_size(batch_size), needs_batches=False)
    reader = Reader(deadline=deadline, timeout=timeout, diagnose=pipeline.diagnose_stall)
    batches: Any = pipeline.batches
    try:
        if elements.is_tf_dataset(batches):
            return _optimize_dataset(batches, settings, reader, trainer)
        if isinstance(batches, PyDatasetBatches) and parallel_python:
            best, reason = best_workers(Workers(batches.original, batches.original.workers, reader))
            if not reason:
                _log.warning(CAVEAT)
                return best.build()
    except DsourceError:
        raise
    except Exception as error:
        raise pipeline.explain(error) from error
    return batches if isinstance(batches, RegeneratedBatches) else batches.original


def waiting_trainer(seconds: float) -> Trainer:
    return Trainer(WaitingConsumer(seconds), seconds * 1000)


def _optimize_dataset(dataset: Any, settings: Settings, reader: Reader, trainer: Trainer | None) -> Any:
    from dsource.profiling.tuning.session import opened

    with opened(dataset, settings, reader) as session:
        session.run(trainer.consume if trainer else None)
    for win in session.search.wins:
        _log.info("%s: %.1f times as fast", win.proposal.title, win.gain)
        if win.proposal.caveat and not win.proposal.needs:
            _log.warning(win.proposal.caveat)
    return session.tuned_dataset()
