"""The weightless layers at a Keras model's front: finding them by running the model, and stepping without them.

Running finds them alike in a sequential, a nested, a functional and a subclassed model.
"""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import keras

from dsource import keras_compat, nest
from dsource.nest import Element
from dsource.profiling.consumers.keras_model import KerasConsumer

Call = Callable[..., Element]

# These only relabel or scale their input, so that a front made of them alone is not worth a second compilation.
_TRIVIAL = ("InputLayer", "Identity", "Flatten", "Reshape", "Rescaling", "Masking", "Dropout", "Concatenate")


@dataclass(frozen=True)
class LayerCall:
    layer: keras.Layer
    arguments: tuple[Element, ...]
    options: Mapping[str, Element]
    output: Element


class _ReachedWeights(BaseException):
    """Ends a forward pass. Keras would rewrite an Exception."""


def front_calls(model: keras.Model, features: Element, *, training: bool) -> list[LayerCall]:
    """Return the calls of weightless layers that no layer with weights feeds. It is empty if all are trivial."""
    weightless, weighted = _layers_by_weights(model)
    if not weighted or not any(map(_is_costly, weightless)):
        return []
    calls: list[LayerCall] = []
    deeper: set[int] = set()  # the layers that were called behind weights
    untouched = {id(leaf) for leaf in nest.flatten(features)}  # the tensors that no weight has had a part in

    def watch(layer: keras.Layer, call: Call, /, *arguments: Element, **options: Element) -> Element:
        output = call(*arguments, **options)
        if deeper and not untouched.issuperset(map(id, nest.flatten(arguments))):
            deeper.add(id(layer))
        else:
            calls.append(LayerCall(layer, arguments, options, output))
            untouched.update(map(id, nest.flatten(output)))
        return output

    def stop(layer: keras.Layer, call: Call, /, *arguments: Element, **options: Element) -> Element:
        if len(nest.flatten(features)) == 1:  # With more inputs, another may have a front of its own.
            raise _ReachedWeights
        deeper.add(id(layer))
        return call(*arguments, **options)

    with _calls_replaced(weightless, watch), _calls_replaced(weighted, stop), contextlib.suppress(_ReachedWeights):
        if keras_compat.takes_training(model):
            model(features, training=training)
        else:
            model(features)
    calls = [call for call in calls if id(call.layer) not in deeper]
    if not any(_is_costly(call.layer) for call in calls):
        return []
    return calls


@contextlib.contextmanager
def skipping(model: keras.Model, calls: Sequence[LayerCall]) -> Iterator[None]:
    """Make the layers hand on the outputs that they gave in `calls`, in any step that is traced or run in the block."""
    layers = {id(call.layer): call.layer for call in calls}
    replays = {key: itertools.cycle([call for call in calls if id(call.layer) == key]) for key in layers}

    def replay(layer: keras.Layer, call: Call, /, *arguments: Element, **options: Element) -> Element:
        recorded = next(replays[id(layer)])
        if _ranks(arguments) != _ranks(recorded.arguments):
            return call(*arguments, **options)
        return recorded.output

    # JAX would find its trace of an equal bound method, which has the layers in it.
    steps = {name: functools.partial(getattr(model, name)) for name in ("train_step", "test_step", "predict_step")}
    with _calls_replaced(list(layers.values()), replay), _attributes_set(model, steps):
        yield


def costliest(calls: Sequence[LayerCall], consumer: KerasConsumer) -> keras.Layer:
    """Return the layer whose call takes longest."""

    def seconds(call: LayerCall) -> float:
        # Run eagerly, the layer with the most ops would always win.
        run = consumer.traced(functools.partial(call.layer, **call.options))
        times = []
        for _ in range(4):
            start = time.perf_counter()
            consumer.wait_for(run(*call.arguments))
            times.append(time.perf_counter() - start)
        return min(times)

    candidates = [call for call in calls if _is_costly(call.layer)]
    if len(candidates) == 1:
        return candidates[0].layer
    return max(candidates, key=seconds).layer


def _is_costly(layer: keras.Layer) -> bool:
    return type(layer).__name__ not in _TRIVIAL


def _has_weights(layer: keras.Layer) -> bool:
    """A frozen layer is still a part of the network, but the statistics that Normalization adapts are not."""
    return bool(layer.weights) and not isinstance(layer, keras.layers.Normalization)


def _layers_by_weights(model: keras.Model) -> tuple[list[keras.Layer], list[keras.Layer]]:
    """Return the outermost weightless layers that are no mere containers, and the innermost layers with weights."""
    weightless, weighted = [], []
    for layer in keras_compat.all_layers(model)[1:]:
        if isinstance(layer, keras.Model | keras.layers.Pipeline):
            continue
        if not _has_weights(layer):
            weightless.append(layer)
        elif not any(inner.weights for inner in keras_compat.all_layers(layer)[1:]):
            weighted.append(layer)
    inside = {id(inner) for layer in weightless for inner in keras_compat.all_layers(layer)[1:]}
    return [layer for layer in weightless if id(layer) not in inside], weighted


def _ranks(arguments: Element) -> list[int]:
    return [len(getattr(leaf, "shape", ())) for leaf in nest.flatten(arguments)]


@contextlib.contextmanager
def _calls_replaced(layers: Sequence[keras.Layer], replacement: Call) -> Iterator[None]:
    """Send each layer's calls to `replacement`, with the layer and its own `call` ahead of the arguments."""
    with contextlib.ExitStack() as stack:
        for layer in layers:
            call = functools.update_wrapper(functools.partial(replacement, layer, layer.call), layer.call)
            stack.enter_context(_attributes_set(layer, {"call": call}))
        yield


@contextlib.contextmanager
def _attributes_set(layer: keras.Layer, values: Mapping[str, object]) -> Iterator[None]:
    own = vars(layer)  # Past Keras' tracking.
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            del own[name]
        own.update(before)
