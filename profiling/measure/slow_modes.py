"""The switches that make a step slow for the sake of debugging, and how to turn each off for a trial."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Switch:
    """`calls` and `keywords` find the user's line that sets it. `turn` is None if it is read only once."""

    library: str
    is_on: Callable[[], object]
    turn: Callable[[bool], object] | None
    fix: str
    calls: tuple[str, ...] = ()
    keywords: tuple[str, ...] = ()

    @contextlib.contextmanager
    def off(self) -> Iterator[None]:
        assert self.turn
        self.turn(False)
        try:
            yield
        finally:
            self.turn(True)


def _jax_switch(name: str, effect: str) -> Switch:
    return Switch(
        "jax",
        lambda: getattr(sys.modules["jax"].config, name),
        lambda value: sys.modules["jax"].config.update(name, value),
        f"{name} is on, which {effect}. Turn it off, and on again only to debug.",
        (name.removeprefix("jax_"),),
        (name, name.upper()),
    )


SWITCHES = (
    Switch(
        "torch",
        lambda: sys.modules["torch"].is_anomaly_enabled(),
        lambda value: sys.modules["torch"].set_anomaly_enabled(value),
        "Anomaly detection is on, which records a traceback for each operation. Turn it on only to find a NaN.",
        ("set_detect_anomaly", "detect_anomaly"),
        ("detect_anomaly",),
    ),
    Switch(
        "tensorflow",
        lambda: sys.modules["tensorflow"].config.functions_run_eagerly(),
        lambda value: sys.modules["tensorflow"].config.run_functions_eagerly(value),
        "Every tf.function runs operation by operation. Call run_functions_eagerly(True) only to debug.",
        ("run_functions_eagerly", "experimental_run_functions_eagerly"),
    ),
    _jax_switch("jax_disable_jit", "runs every jitted function operation by operation"),
    _jax_switch("jax_debug_nans", "checks the result of every call"),
    _jax_switch("jax_debug_infs", "checks the result of every call"),
    Switch(
        "torch",
        lambda: os.environ.get("CUDA_LAUNCH_BLOCKING") == "1" and sys.modules["torch"].cuda.is_initialized(),
        None,
        "CUDA_LAUNCH_BLOCKING=1 makes the program wait for each kernel. Set it only to debug.",
        keywords=("CUDA_LAUNCH_BLOCKING",),
    ),
)


def switches_of(model: Any) -> list[Switch]:
    """Return those of a Keras model that are on. Its PyTorch backend runs eagerly in any case."""
    backend = sys.modules["keras"].backend.backend()
    switches = []
    if model.run_eagerly and backend != "torch":
        fix = "run_eagerly=True runs the step operation by operation. Pass it to compile only to debug."
        switches.append(
            Switch("keras", bool, functools.partial(setattr, model, "run_eagerly"), fix, (), ("run_eagerly",))
        )
    if backend == "jax" and not model.jit_compile:

        def turn(is_slow: bool) -> None:
            model.jit_compile = not is_slow

        fix = "On JAX, jit_compile=False runs the step operation by operation. Leave it at its default."
        switches.append(Switch("keras", bool, turn, fix, (), ("jit_compile",)))
    return switches


def switches_on() -> list[Switch]:
    return [switch for switch in SWITCHES if sys.modules.get(switch.library) and switch.is_on()]
