"""What a step saves without padding, or without a Keras model's front layers, timed in turn with the step as it is.

The steps belong inside the consumer's `borrowing`, which undoes all that they change.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, cast

from dsource import elements, keras_compat
from dsource.modes import Mode
from dsource.nest import Element
from dsource.pipeline.construction import constructed_at
from dsource.profiling.consumers.base import Consumer
from dsource.profiling.consumers.devices import on_device
from dsource.profiling.measure.compiling import few_lengths
from dsource.profiling.measure.padding import find_padding
from dsource.profiling.measure.waste import Saving, sure_saving
from dsource.profiling.probes.base import Probe, Remedy
from dsource.usercode import definition_of

if TYPE_CHECKING:
    import keras

    from dsource.profiling.consumers.keras_model import KerasConsumer

_PAIRS = 7
_BLOCK_SECONDS = 0.04


def step_savings(consumer: Consumer, probe: Probe, batches: Sequence[Element], seconds: float) -> list[Saving]:
    """Return the changes that make the step quicker. Call it last, since a loop that refuses a batch has ended."""
    experiments = {"padding": lambda: padding_saving(consumer, probe, batches, seconds)}
    if consumer.backend:
        model_consumer = cast("KerasConsumer", consumer)
        experiments = {"front layers": lambda: preprocessing_saving(model_consumer, batches[0], seconds)} | experiments
    savings = []
    for name, experiment in experiments.items():
        try:
            savings.append(experiment())
        except Exception as error:  # The verdict stands without it.
            probe.notes.append(f"The step could not be timed without its {name}: {type(error).__name__}.")
    return [saving for saving in savings if saving]


def padding_saving(consumer: Consumer, probe: Probe, batches: Sequence[Element], seconds: float) -> Saving | None:
    """Time the step on a batch that is cut to its longest example, if it is padded and the step accepts that."""
    padded = find_padding([elements.to_numpy(batch) for batch in batches])
    if padded is None:
        return None
    remedy, trimmed, model = probe.blame_shapes(()), padded.trimmed(), getattr(consumer, "model", None)
    # Each batch's own length would be compiled for. A loop in these libraries usually traces its step.
    if getattr(model, "jit_compile", "jax" in sys.modules or "tensorflow" in sys.modules):
        full, covering = max(axis.size for axis in padded.axes), few_lengths(padded.longest)[-1]
        lengths = sorted({min(covering, full), full})
        if covering > full / 2:
            lengths = [*few_lengths(full)[:-1], full]
        remedy = Remedy(remedy.line, probe.blame_shapes(lengths).fix)
        trimmed = padded.trimmed(lambda longest: min(length for length in lengths if length >= longest))
    if model is not None and _open_input_sizes(model, {axis.axis for axis in padded.axes}):
        remedy = dataclasses.replace(remedy, fix=f"{remedy.fix} In keras.Input, give None for that length.")
    whole, trimmed = (consumer.place(consumer.on_host(batch)) for batch in (padded.batch, trimmed))
    try:
        _time_steps(consumer, trimmed, 0)
    except Exception:  # The step needs this length, as one that flattens it does.
        return None
    fraction = _saved_fraction(
        functools.partial(_time_steps, consumer, whole), functools.partial(_time_steps, consumer, trimmed), seconds
    )
    if not fraction:
        return None
    return Saving("padding", fraction, remedy)


def preprocessing_saving(consumer: KerasConsumer, batch: Element, seconds: float) -> Saving | None:
    """Time the step with the model's weightless front layers left out."""
    from dsource.profiling.measure import front_layers

    model, batch = consumer.model, consumer.place(consumer.on_host(elements.to_numpy(batch)))
    with on_device(consumer.device):
        calls = front_layers.front_calls(model, elements.unpack(batch)[0], training=consumer.mode is Mode.TRAIN)
    if not calls:
        return None
    second = type(consumer)(model, consumer.mode, consumer.device)  # It traces a step of its own.

    def time_without(block_seconds: float) -> float:
        with front_layers.skipping(model, calls):
            return _time_steps(second, batch, block_seconds)

    time_without(0)
    fraction = _saved_fraction(functools.partial(_time_steps, consumer, batch), time_without, seconds)
    if not fraction:
        return None
    with on_device(consumer.device):
        layer = front_layers.costliest(calls, consumer)
    names = list(dict.fromkeys(type(call.layer).__name__ for call in calls))
    fix = f"Take {', '.join(names)} out of the model"
    if len(names) > 1:
        fix += f" ({type(layer).__name__} costs most)"
    fix += (
        ". Apply what is not random to the data once, before training. Apply the rest in the loader, as with "
        ".map(lambda x, y: (augment(x), y), num_parallel_calls=tf.data.AUTOTUNE), which gains only with cores to spare."
    )
    return Saving("preprocessing", fraction, Remedy(constructed_at(layer) or definition_of(layer.call), fix))


def _open_input_sizes(model: keras.Model, axes: set[int]) -> bool:
    """Stop the model from checking its inputs against keras.Input, and return whether that fixes one of these axes."""
    is_fixed = False
    for layer in keras_compat.all_layers(model):
        graph = keras_compat.functional_graph(layer)
        if graph is None:
            continue
        with contextlib.suppress(AttributeError):
            graph.input_spec = None
        if layer is model:
            is_fixed = any(any(tensor.shape[axis : axis + 1]) for tensor in graph.inputs for axis in axes)
    return is_fixed


def _saved_fraction(usual: Callable[[float], float], changed: Callable[[float], float], seconds: float) -> float:
    """Return the part of the step that the change saves. Each function times steps for the seconds that it is given."""
    pairs: list[tuple[float, float]] = []
    deadline = time.perf_counter() + seconds
    while len(pairs) < _PAIRS and (not pairs or time.perf_counter() < deadline or len(pairs) * pairs[0][0] < 1):
        pairs.append((usual(_BLOCK_SECONDS), changed(_BLOCK_SECONDS)))
    return sure_saving(pairs)


def _time_steps(consumer: Consumer, batch: Element, seconds: float) -> float:
    """Return the median time of a step, over at least one."""
    times: list[float] = []
    consumer.synchronize()
    while not times or sum(times) < seconds:
        start = time.perf_counter()
        consumer.step(batch)
        consumer.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
