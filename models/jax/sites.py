"""The places where a traced function uses its weights, and running it with a tap on each of those.

A tap is a zero that is added to an operation's result. Its gradient and the operation's other operand are all that a
rule needs, so the weight's own gradient is never built.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias, cast

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend import core

Path: TypeAlias = tuple[int, ...]
"""The number of an equation, after those of the calls and loops that it lies in."""
Taps: TypeAlias = dict[Path, jax.Array]
_CALLS = ("jit", "pjit")


@dataclass(frozen=True)
class Site:
    path: Path
    equation: core.JaxprEqn
    slot: int
    """Which of the two operands is the weight."""
    loops: tuple[int, ...]
    """The lengths of the loops around it. Its tap and its operand get a first axis for each."""

    @property
    def result(self) -> ShapedArray:
        return spec_of(self.equation.outvars[0])

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return spec_of(self.equation.invars[self.slot]).shape

    def zero_tap(self) -> jax.Array:
        return jnp.zeros((*self.loops, *self.result.shape), self.result.dtype)


def spec_of(atom: core.Var | core.Literal) -> ShapedArray:
    """Return the shape and type of an operand or result that is an array."""
    return cast(ShapedArray, atom.aval)


class Uses:
    """By a weight's place among the function's first arguments: its sites, or else why it cannot have a rule."""

    def __init__(self, jaxpr: core.Jaxpr, places: Iterable[int], has_rule: Callable[[Site], bool]) -> None:
        self.sites: dict[int, list[Site]] = defaultdict(list)
        self.obstacles: dict[int, str] = {}
        self._has_rule = has_rule
        self._walk(jaxpr, {jaxpr.invars[place]: place for place in places}, (), ())

    def _walk(self, jaxpr: core.Jaxpr, weights: dict[core.Var, int], path: Path, loops: tuple[int, ...]) -> None:
        for number, equation in enumerate(jaxpr.eqns):
            used = _weights_among(equation.invars, weights)
            if not used:
                continue
            name, here = equation.primitive.name, (*path, number)
            site = Site(here, equation, min(used), loops)
            if name == "convert_element_type" and jnp.issubdtype(site.result.dtype, jnp.floating):
                weights[equation.outvars[0]] = used[0]
            elif name in _CALLS or (name == "scan" and max(used) < _scan_counts(equation)[0]):
                body = equation.params["jaxpr"].jaxpr
                inner_loops = loops
                if name == "scan":
                    inner_loops += (equation.params["length"],)
                self._walk(body, {body.invars[slot]: place for slot, place in used.items()}, here, inner_loops)
            elif len(used) == 1 and self._has_rule(site):
                self.sites[used[site.slot]].append(site)
            else:
                self.obstacles |= dict.fromkeys(used.values(), f"there is no rule for this use of {name}")
        self.obstacles |= dict.fromkeys(_weights_among(jaxpr.outvars, weights).values(), "a function returns it")


def _scan_counts(equation: core.JaxprEqn) -> tuple[int, int]:
    """Return how many of a scan's operands are the same at each step, and how many after those are carried."""
    if "num_consts" in equation.params:  # JAX 0.10 and earlier.
        return equation.params["num_consts"], equation.params["num_carry"]
    fixed, carried, _ = equation.params["ft_in"].unpack()
    return len(fixed), len(carried)


def _weights_among(atoms: Sequence[core.Var | core.Literal], weights: Mapping[core.Var, int]) -> dict[int, int]:
    return {slot: weights[atom] for slot, atom in enumerate(atoms) if isinstance(atom, core.Var) and atom in weights}


def run_with_taps(
    closed: core.ClosedJaxpr, arguments: Sequence[jax.Array], sites: Mapping[Path, Site], taps: Taps, path: Path = ()
) -> tuple[list[jax.Array], Taps]:
    """Return the function's results, and the operand that met the weight at each tapped site."""
    jaxpr = closed.jaxpr
    operands: Taps = {}
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))

    def read(atom: core.Var | core.Literal) -> jax.Array:
        if isinstance(atom, core.Literal):
            return atom.val
        return known[atom]

    taps_by_equation: dict[int, Taps] = defaultdict(dict)
    for tapped, tap in taps.items():
        taps_by_equation[tapped[len(path)]][tapped] = tap
    for number, equation in enumerate(jaxpr.eqns):
        here, inputs, inside = (*path, number), list(map(read, equation.invars)), taps_by_equation[number]
        found: Taps = {}
        if not inside:
            results = _apply(equation, inputs)
        elif here in inside:
            results, found = [_apply(equation, inputs)[0] + taps[here]], {here: inputs[1 - sites[here].slot]}
        elif equation.primitive.name == "scan":
            results, found = _scan_with_taps(equation, inputs, sites, inside, here)
        else:
            results, found = run_with_taps(equation.params["jaxpr"], inputs, sites, inside, here)
        operands |= found
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars)), operands


def _scan_with_taps(
    equation: core.JaxprEqn, inputs: list[jax.Array], sites: Mapping[Path, Site], taps: Taps, path: Path
) -> tuple[list[jax.Array], Taps]:
    options = equation.params
    fixed, carried = _scan_counts(equation)

    def step(
        carry: list[jax.Array], own: tuple[list[jax.Array], Taps]
    ) -> tuple[list[jax.Array], tuple[list[jax.Array], Taps]]:
        results, operands = run_with_taps(options["jaxpr"], [*inputs[:fixed], *carry, *own[0]], sites, own[1], path)
        return results[:carried], (results[carried:], operands)

    start, sequences = inputs[fixed : fixed + carried], inputs[fixed + carried :]
    carry, of_each_step = jax.lax.scan(step, start, (sequences, taps), options["length"], options["reverse"])
    stacked, operands = of_each_step
    return [*carry, *stacked], operands


def _apply(equation: core.JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array]:
    options = equation.primitive.get_bind_params(equation.params)
    if isinstance(options, tuple):  # Older versions of JAX pass inner functions ahead of the operands.
        functions, options = options
        inputs = [*functions, *inputs]
    with equation.ctx.manager:
        results = equation.primitive.bind(*inputs, **options)
    if equation.primitive.multiple_results:
        return results
    return [results]


def all_equations(jaxpr: core.Jaxpr, repeats: int = 1) -> Iterator[tuple[core.JaxprEqn, int]]:
    """Yield the equations at any depth, each with how often the loops around it run."""
    for equation in jaxpr.eqns:
        yield equation, repeats
        for option in jax.tree.leaves(list(equation.params.values())):
            inner = getattr(option, "jaxpr", option)
            if isinstance(inner, core.Jaxpr):
                yield from all_equations(inner, repeats * equation.params.get("length", 1))


def downstream(jaxpr: core.Jaxpr, sources: Iterable[core.Var]) -> set[core.Var]:
    """Return the sources and all that may depend on them."""
    reached = set(sources)
    for equation in jaxpr.eqns:
        if any(isinstance(atom, core.Var) and atom in reached for atom in equation.invars):
            reached.update(equation.outvars)
    return reached


def upstream(jaxpr: core.Jaxpr, result: core.Var | core.Literal) -> set[core.Var]:
    """Return the result and all that it may depend on."""
    reached = {atom for atom in [result] if isinstance(atom, core.Var)}
    for equation in reversed(jaxpr.eqns):
        if reached.intersection(equation.outvars):
            reached.update(atom for atom in equation.invars if isinstance(atom, core.Var))
    return reached
