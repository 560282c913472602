"""What the `tune` command asks for, and the training step against which it is judged."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from dsource.elements import is_tf_dataset
from dsource.errors import DsourceError
from dsource.explain import summary
from dsource.inputs import DEFAULT_BATCH_SIZE, Inputs, open_inputs
from dsource.modes import Mode
from dsource.nest import Batch
from dsource.profiling.consumers import Consumer, WaitingConsumer, model_consumer
from dsource.profiling.measure.waste import Training
from dsource.profiling.tuning.settings import Settings
from dsource.profiling.tuning.speeds import Trainer
from dsource.reading import working
from dsource.usercode import Line

if TYPE_CHECKING:
    import keras

_STEP_SECONDS = 0.3


@dataclass(frozen=True, kw_only=True)
class Request:
    name: str
    settings: Settings
    mode: Mode
    batch_size: int | None
    step_time: float | None
    duration: float
    timeout: float
    make_model: Callable[[Inputs], "keras.Model"] | None = None
    training: Training = field(default_factory=Training)
    training_line: Line | None = None  # of the script's `fit`, or of its loop over the batches
    training_number: int = 0  # among the script's trainings
    rest_time: float = 0.0  # seconds for each step, on validation, callbacks and all else that is neither it nor input
    progress: bool = False


def batched_for_model(inputs: Inputs, request: Request) -> tuple[Inputs, list[str]]:
    """Return the data, with a batch added if it has none and a model needs one, and the notes that say so."""
    if not is_tf_dataset(inputs.loader.original) or inputs.is_batched:
        return inputs, []
    if request.make_model is None:
        return inputs, ["The data set is not batched, so these times are for single elements."]
    size = inputs.batch_size or DEFAULT_BATCH_SIZE
    with open_inputs(inputs.root.dataset.batch(size)) as batched:  # The outer block keeps its copies alive.
        return batched, [f"The data set is not batched, so it was profiled with .batch({size}) added."]


def waiting_trainer(seconds: float, rest_time: float = 0.0) -> Trainer:
    return Trainer(WaitingConsumer(seconds), seconds * 1000, rest_time * 1000)


@contextlib.contextmanager
def training(inputs: Inputs, request: Request) -> Iterator[Trainer | None]:
    """Yield what takes the steps, if anything does. After the block, a model is as it was."""
    if request.make_model is None:
        yield waiting_trainer(request.step_time, request.rest_time) if request.step_time else None
        return
    consumer = model_consumer(request.make_model, inputs, mode=request.mode)
    with consumer.borrowing():
        (batch,) = inputs.peek()
        yield Trainer(consumer, inputs.run(lambda: _step_ms(consumer, batch)), request.rest_time * 1000)


def _step_ms(consumer: Consumer, batch: Batch) -> float:
    """Return the usual time of a step, after a first one that compiles it."""
    batch = consumer.on_host(batch)
    times: list[float] = []
    with working():
        while len(times) < 3 or sum(times[1:]) < _STEP_SECONDS:
            start = time.perf_counter()
            try:
                consumer.step(batch)
            except Exception as error:
                raise DsourceError(f"The model cannot take a step on this data. {summary(error)}") from error
            consumer.synchronize()
            times.append(time.perf_counter() - start)
    return statistics.median(times[1:]) * 1000
