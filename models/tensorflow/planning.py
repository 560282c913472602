"""Picks the fastest pass that is right for a network, and says why."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Self

import tensorflow as tf
from tqdm import tqdm

from dsource.models.methods import Choice
from dsource.models.step.batch_losses import only_refusals
from dsource.models.tensorflow.batches import leaves
from dsource.models.tensorflow.confirm import confirm_batched, confirm_mapped
from dsource.models.tensorflow.network import Network
from dsource.models.tensorflow.passes import BatchedPass, MappedPass
from dsource.models.tensorflow.probe import Probe, refuse_mixing
from dsource.models.tensorflow.rows import Unproved
from dsource.models.tensorflow.rules.forms import Forms, cheapest, tensors_of
from dsource.models.tensorflow.traits import Traits

Pass = BatchedPass | MappedPass
# Keras and AutoGraph put lines that start like this around an error.
_WRAPPING_LINES = ("in user code", "File ", "Exception encountered", "Graph execution error")
_ONE_CALL_AT_A_TIME = "tf.py_function can differentiate only its latest call"
_NO_PROBE = "the network could not be probed with synthetic inputs"


class Plan(NamedTuple):
    choices: tuple[Choice, ...]
    gradient_bytes: int
    """What one example's forms take."""


class Progress:
    """Names the stage that planning is in: on a terminal once it has taken a second, elsewhere for a large network."""

    def __init__(self, network: Network) -> None:
        options: dict[str, object] = {"delay": 1, "disable": None}
        if network.is_large:
            options = {}
        layout = "Planning per-example gradients: {desc} [{elapsed}]"
        self._bar = tqdm(desc="starting", bar_format=layout, leave=False, mininterval=0, miniters=0, **options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._bar.close()

    def begin(self, stage: str) -> None:
        self._bar.set_description_str(stage, refresh=False)
        self._bar.update()


def plan_with_rewrites(
    network: Network, traits: Traits, probes: Iterator[Probe], adopt: Callable[[Pass], None]
) -> Plan:
    """Offer `adopt` the batched pass of a network that is rewritten for it. Raise if that pass does not apply."""
    if traits.obstacles or traits.writes_directly:
        raise Unproved(next(iter(traits.obstacles.values()), "a layer assigns to a variable"))
    _refuse_batching(traits)
    probe = next(probes, None)
    if probe is None:
        raise Unproved(_NO_PROBE)
    refuse_mixing(probe, replayable=True)
    backward, forms = _confirmed_batched(itertools.chain([probe], itertools.islice(probes, 1)), traits)
    adopt(backward)
    return _plan_of(network, backward, forms, traits, "auto", {})


def make_plan(
    network: Network,
    traits: Traits,
    method: str,
    probes: Iterator[Probe],
    adopt: Callable[[Pass], None],
    setback_of_rewrites: str | None,
) -> Plan:
    """Offer confirmed passes to `adopt`, fastest first, until it does not raise. The plain loop comes last."""
    probe = None
    if not traits.writes_directly:
        with only_refusals():  # The network may run on one example and still fail on a batch.
            probe = next(probes, None)
    setbacks: dict[str, str] = {}  # Why `batched`, `rules` or `vectorized` does not apply.
    ruled: frozenset[int] = frozenset()
    if setback_of_rewrites:
        setbacks["batched"] = setback_of_rewrites
    if probe is None:
        setbacks["rules"] = _NO_PROBE
    else:
        refuse_mixing(probe, replayable=traits.replayable)
        if method in ("auto", "rules"):
            ruled = frozenset(traits.rule_ops)

    sparse = not traits.sized_by_data
    attempts: list[tuple[str, MappedPass | None]] = []
    if ruled and not traits.obstacles:
        attempts.append(("batched", None))
    if ruled:
        attempts.append(("vectorized", MappedPass(True, ruled, sparse)))
    if method != "loop":
        attempts.append(("vectorized", MappedPass(True, frozenset(), sparse)))
    if ruled:
        attempts.append(("rules", MappedPass(False, ruled, sparse)))

    backward: Pass
    for stage, mapped in attempts:
        if stage == "vectorized" and stage in setbacks:
            continue
        try:
            if mapped is None:
                backward, forms = _confirmed_batched(itertools.chain([probe], itertools.islice(probes, 1)), traits)
            else:
                backward, forms = mapped, _confirmed_mapped(mapped, probe, traits)
            adopt(backward)
            break
        except Unproved as reason:
            if mapped and mapped.ruled:
                stage = "rules"  # Vectorizing may still work without them.
            setbacks[stage] = str(reason)
        except Exception as error:  # Ops without a vectorized form fail in many ways. The loop raises real faults.
            setbacks[stage] = describe_failure(error)
    else:
        backward, forms = MappedPass(False, frozenset(), sparse), []
        adopt(backward)
    return _plan_of(network, backward, forms, traits, method, setbacks)


def describe_failure(error: Exception) -> str:
    if isinstance(error, Unproved):
        return str(error)
    return f"it fails with {type(error).__name__}: {_first_line(error)}"


def _plan_of(
    network: Network, backward: Pass, forms: Forms, traits: Traits, method: str, setbacks: dict[str, str]
) -> Plan:
    choices = []
    for number, variable in enumerate(network.variables):
        choices.append(Choice(variable.path, *_explain(number, backward, traits, method, setbacks)))
    return Plan(tuple(choices), _gradient_bytes(network, forms))


def _refuse_batching(traits: Traits) -> None:
    if traits.penalized:
        raise Unproved("a layer adds a loss that is already reduced over the batch")
    if traits.calls_eager_python:
        raise Unproved(_ONE_CALL_AT_A_TIME)
    if not traits.replayable:
        raise Unproved("the network's random draws cannot be repeated for the probe")


def _confirmed_batched(probes: Iterable[Probe | None], traits: Traits) -> tuple[BatchedPass, Forms]:
    _refuse_batching(traits)
    for probe in filter(None, probes):
        try:
            return confirm_batched(probe, traits)
        except Unproved as reason:
            last_reason = reason
    raise last_reason


def _confirmed_mapped(candidate: MappedPass, probe: Probe | None, traits: Traits) -> Forms:
    if candidate.vectorize and (traits.writes_directly or not traits.replayable or traits.sized_by_data):
        raise Unproved("there is state, a stateful random op or a tensor whose size depends on the data")
    if candidate.vectorize and traits.calls_eager_python:
        raise Unproved(_ONE_CALL_AT_A_TIME)
    if probe is None:
        return []
    return confirm_mapped(candidate, probe, traits)


def _explain(number: int, backward: Pass, traits: Traits, method: str, setbacks: dict[str, str]) -> tuple[str, str]:
    """Return the method that a variable gets, and the reason."""
    if number not in traits.rule_ops and number not in traits.obstacles:
        return "none", "the loss does not depend on it"
    if isinstance(backward, BatchedPass):
        return "rules", f"{traits.rule_ops[number]}, from one backward pass over the batch"
    if number in backward.ruled:
        inside = "vectorized_map" if backward.vectorize else "the loop"
        reason = setbacks.get("batched", "other variables need it")
        return "rules", f"{traits.rule_ops[number]}, inside {inside}: {reason}"
    reasons = []
    if method in ("auto", "rules"):
        reasons.append(traits.obstacles.get(number) or setbacks["rules"])
        if setbacks.get("batched", reasons[0]) != reasons[0]:
            reasons.append(f"one pass over the batch does not apply: {setbacks['batched']}")
    if backward.vectorize:
        return "vectorized", "; ".join(reasons) or "as asked"
    if method != "loop":
        reasons.append(f"vectorized_map does not apply: {setbacks['vectorized']}")
    return "loop", "; ".join(reasons) or "as asked"


def _gradient_bytes(network: Network, forms: Forms) -> int:
    if not forms:
        return sum(math.prod(variable.shape) * tf.as_dtype(variable.dtype).size for variable in network.variables)
    held = {id(tensor): tensor for tensor in leaves(tensors_of(forms + cheapest(forms)))}
    return sum(math.prod(tensor.shape[1:]) * tensor.dtype.size for tensor in held.values())


def _first_line(error: Exception) -> str:
    """Return the first line of the error that says something."""
    lines = (line.strip().replace("\x1b[1m", "").replace("\x1b[0m", "") for line in str(error).splitlines())
    return next((line for line in lines if line and not line.startswith(_WRAPPING_LINES)), "")[:120]
