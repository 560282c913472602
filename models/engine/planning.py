"""Picks the fastest pass that is right for a network, and says why."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from dsource.models.engine import mixing
from dsource.models.engine.batches import Batch
from dsource.models.engine.confirm import Unconfirmed, confirm_batched, confirm_mapped
from dsource.models.engine.facts import Facts
from dsource.models.engine.network import Network
from dsource.models.engine.passes import BatchedPass, MappedPass
from dsource.models.engine.probe import Probe, probes
from dsource.models.rules.forms import Form

AnyPass = BatchedPass | MappedPass
WRAPPING = ("in user code", "File ", "Exception encountered", "Graph execution error")
ONE_CALL_AT_A_TIME = "tf.py_function can differentiate only its latest call"


class Choice(NamedTuple):
    """How one variable's per-example gradients are computed."""

    variable: str
    method: str
    """`rules`, `vectorized` or `loop`; `none` if the loss does not depend on the variable."""
    reason: str


@dataclass(frozen=True)
class Plan:
    backward: AnyPass
    choices: tuple[Choice, ...]
    gradient_bytes: int
    """What one example's forms take."""


def make_plan(
    network: Network, facts: Facts, method: str, spec: Batch, shapes: Any, rehearse: Callable[[AnyPass], object]
) -> Plan:
    """`rehearse` traces a pass with the real loss, which the probe leaves out, and raises if that fails."""
    setbacks: dict[str, str] = {}
    found = iter(()) if facts.writes_directly else probes(network, spec, shapes)
    try:
        probe = next(found, None)
    except Exception:  # The network may run on one example and still fail on a batch.
        probe = None
    if probe:
        mixing.refuse_mixing(probe, replayable=facts.replayable)
    ruled = frozenset(facts.ops) if probe and method in ("auto", "rules") else frozenset()
    if not probe:
        setbacks["rules"] = "the network could not be probed with synthetic inputs"

    def attempts() -> Iterator[tuple[str, Callable[[], tuple[AnyPass, Sequence[Form | None]]]]]:
        if probe and ruled and not facts.obstacles:
            yield "batched", lambda: _batched(itertools.chain([probe], itertools.islice(found, 1)), facts)
        for vectorize in (True, False) if method != "loop" else ():
            for with_rules in (ruled, frozenset()) if ruled else (ruled,):
                candidate = MappedPass(vectorize, with_rules, not facts.sized_by_data)
                if (vectorize or with_rules) and not (vectorize and "vectorized" in setbacks):
                    stage = "vectorized" if vectorize else "rules"
                    yield stage, lambda candidate=candidate: _mapped(candidate, probe, facts)  # type: ignore[misc]

    for stage, attempt in attempts():
        try:
            backward, forms = attempt()
            rehearse(backward)
            break
        except Unconfirmed as reason:
            setbacks["rules" if stage == "vectorized" and ruled and "rules" not in setbacks else stage] = str(reason)
        except Exception as error:  # Ops without a vectorized form fail in many ways. The loop raises real faults.
            setbacks[stage] = f"it fails with {type(error).__name__}: {_first_line(error)}"
    else:
        backward, forms = MappedPass(False, frozenset(), not facts.sized_by_data), ()
        rehearse(backward)
    choices = tuple(
        Choice(variable.path, *_explain(number, backward, facts, method, setbacks))
        for number, variable in enumerate(network.variables)
    )
    return Plan(backward, choices, _gradient_bytes(network, forms))


def fallback_warning(plan: Plan, method: str) -> str | None:
    others = [choice for choice in plan.choices if method != "auto" and choice.method not in (method, "none")]
    if not others:
        return None
    first, more = others[0], f" (and {len(others) - 1} more)" if len(others) > 1 else ""
    return f"method={method!r} falls back to {first.method!r} for {first.variable}{more}: {first.reason}."


def _batched(candidates: Iterator[Probe], facts: Facts) -> tuple[AnyPass, Sequence[Form | None]]:
    if facts.penalized:
        raise Unconfirmed("a layer adds a loss that is already reduced over the batch")
    if facts.calls_eager_python:
        raise Unconfirmed(ONE_CALL_AT_A_TIME)
    if facts.steered_by:
        raise Unconfirmed(f"what {facts.steered_by} does may depend on the whole batch")
    if not facts.replayable:
        raise Unconfirmed("the network's random draws cannot be repeated for the probe")
    for probe in candidates:
        if facts.random and mixing.depends_on_batch_size(probe):
            raise Unconfirmed("an example's output depends on the size of its batch")
        try:
            return confirm_batched(probe, facts)
        except Unconfirmed as reason:
            last = reason
    raise last


def _mapped(candidate: MappedPass, probe: Probe | None, facts: Facts) -> tuple[AnyPass, Sequence[Form | None]]:
    if candidate.vectorize and (facts.writes_directly or not facts.replayable or facts.sized_by_data):
        raise Unconfirmed("there is state, a stateful random op or a tensor whose size depends on the data")
    if candidate.vectorize and facts.calls_eager_python:
        raise Unconfirmed(ONE_CALL_AT_A_TIME)
    return candidate, confirm_mapped(candidate, probe, facts) if probe else ()


def _explain(number: int, backward: AnyPass, facts: Facts, method: str, setbacks: dict[str, str]) -> tuple[str, str]:
    if number in facts.unused:
        return "none", "the loss does not depend on it"
    if isinstance(backward, BatchedPass):
        return "rules", f"{facts.ops[number]}, from one backward pass over the batch"
    if number in backward.ruled:
        inside = "vectorized_map" if backward.vectorize else "the loop"
        return "rules", f"{facts.ops[number]}, inside {inside}: {setbacks.get('batched', 'other variables need it')}"
    reasons = []
    if method in ("auto", "rules"):
        reasons.append(facts.obstacles.get(number) or setbacks["rules"])
    if method != "loop" and not backward.vectorize:
        reasons.append(f"vectorized_map does not apply: {setbacks['vectorized']}")
    return "vectorized" if backward.vectorize else "loop", "; ".join(reasons) or "as asked"


def _gradient_bytes(network: Network, forms: Sequence[Form | None]) -> int:
    if not forms:
        return sum(math.prod(variable.shape) * tf.as_dtype(variable.dtype).size for variable in network.variables)
    held = {id(tensor): tensor for form in forms if form for tensor in (*form.tensors, *form.cheapest().tensors)}
    return sum(math.prod(tensor.shape[1:]) * tensor.dtype.size for tensor in held.values())


def _first_line(error: Exception) -> str:
    """The first that says something; Keras and AutoGraph put lines of their own around an error."""
    lines = (line.strip().replace("\x1b[1m", "").replace("\x1b[0m", "") for line in str(error).splitlines())
    return next((line for line in lines if line and not line.startswith(WRAPPING)), "")[:120]
