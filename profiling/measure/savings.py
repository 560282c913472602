"""What a step saves without padding, front layers or debugging switches, timed in turn with the step as it is.

The steps belong inside the consumer's `borrowing`, which undoes all that they change.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, cast

from dsource import elements, keras_compat
from dsource.modes import Mode
from dsource.nest import Batch, Element
from dsource.pipeline.construction import constructed_at
from dsource.profiling.consumers.base import Consumer
from dsource.profiling.consumers.devices import on_device
from dsource.profiling.measure.compiling import few_lengths
from dsource.profiling.measure.padding import Padded, find_padding
from dsource.profiling.measure.slow_modes import switches_of, switches_on
from dsource.profiling.measure.waste import Saving, sure_saving
from dsource.profiling.probes.base import Probe, Remedy
from dsource.usercode import definition_of

if TYPE_CHECKING:
    import keras

    from dsource.profiling.consumers.keras_model import KerasConsumer

_PAIRS = 7
_BLOCK_SECONDS = 0.04


def step_savings(consumer: Consumer, probe: Probe, batches: Sequence[Element], seconds: float) -> list[Saving]:
    """Return the changes that make the step quicker."""
    experiments = {"padding": lambda: padding_saving(consumer, probe, batches, seconds)}
    if consumer.backend:
        model_consumer = cast("KerasConsumer", consumer)
        experiments = {
            "front layers": lambda: preprocessing_saving(model_consumer, probe, batches[0], seconds),
            "debugging switches": lambda: slow_mode_saving(model_consumer, batches[0], seconds),
            **experiments,
        }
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
    model = getattr(consumer, "model", None)
    lengths = lengths_to_compile(padded) if getattr(model, "jit_compile", False) else []
    remedy = padding_remedy(probe, lengths)
    trimmed = padded.trimmed(lambda longest: min((length for length in lengths if length >= longest), default=longest))
    if model is not None and _open_input_sizes(model, {axis.axis for axis in padded.axes}):
        remedy = dataclasses.replace(remedy, fix=f"{remedy.fix} Any keras.Input needs None for that length.")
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


def lengths_to_compile(padded: Padded) -> list[int]:
    """Return the few lengths to pad to, for a step that would compile again for each batch's own length."""
    full, covering = max(axis.size for axis in padded.axes), few_lengths(padded.longest)[-1]
    if covering > full / 2:
        return [*few_lengths(full)[:-1], full]
    return sorted({min(covering, full), full})


def padding_remedy(probe: Probe, lengths: Sequence[int]) -> Remedy:
    return Remedy(probe.blame_shapes(()).line, probe.blame_shapes(lengths).fix)


def slow_mode_saving(consumer: KerasConsumer, batch: Batch, seconds: float) -> Saving | None:
    """Time the step compiled, and with the switches for debugging off."""
    switches = [switch for switch in (*switches_on(), *switches_of(consumer.model)) if switch.turn]
    if not switches:
        return None
    batch = consumer.place(consumer.on_host(elements.to_numpy(batch)))
    second = type(consumer)(consumer.model, consumer.mode, consumer.device)  # It traces a step of its own.

    def time_without(block_seconds: float) -> float:
        with contextlib.ExitStack() as turned:
            for switch in switches:
                turned.enter_context(switch.off())
            return _time_steps(second, batch, block_seconds)

    time_without(0)
    fraction = _saved_fraction(functools.partial(_time_steps, consumer, batch), time_without, seconds)
    if not fraction:
        return None
    return Saving("slow-mode", fraction, Remedy(None, switches[0].fix))


def preprocessing_saving(consumer: KerasConsumer, probe: Probe, batch: Batch, seconds: float) -> Saving | None:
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
        ". Apply what is not random to the data once, before training. Apply the rest "
        f"{probe.in_the_loader}, which gains only with cores to spare."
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


def _time_steps(consumer: Consumer, batch: Batch, seconds: float) -> float:
    """Return the median time of a step, over at least one."""
    times: list[float] = []
    consumer.synchronize()
    while not times or sum(times) < seconds:
        start = time.perf_counter()
        consumer.step(batch)
        consumer.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
