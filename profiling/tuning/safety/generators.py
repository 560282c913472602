"""The random generators of Python, NumPy and PyTorch, behind one set of functions."""

import pickle
import random
import sys
from typing import Any

import numpy as np

from dsource.elements import is_a

Generator = Any  # a random.Random, a BitGenerator or RandomState of NumPy, or a torch.Generator
# A seed that the system chose is far larger than one that anybody types.
_LARGEST_TYPED_SEED = 2**48


def as_generator(value: object) -> Generator | None:
    """Return the object that holds the state, if the value is a generator."""
    if isinstance(value, np.random.Generator):
        return value.bit_generator
    if isinstance(value, random.SystemRandom):
        return None
    if isinstance(value, random.Random | np.random.RandomState | np.random.BitGenerator):
        return value
    return value if is_a(value, "torch", "Generator") else None


def global_generators() -> dict[str, Generator]:
    found = {"random": random.random.__self__, "np.random": np.random.rand.__self__}  # type: ignore[attr-defined]
    if "torch" in sys.modules:
        found["torch"] = sys.modules["torch"].default_generator
    return found


def state_of(generator: Generator) -> bytes:
    if isinstance(generator, random.Random):
        return pickle.dumps(generator.getstate())
    if isinstance(generator, np.random.RandomState):
        return pickle.dumps(generator.get_state(legacy=False))
    if isinstance(generator, np.random.BitGenerator):
        return pickle.dumps(generator.state)
    return pickle.dumps(generator.get_state().numpy())


def set_state(generator: Generator, state: bytes) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(pickle.loads(state))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(pickle.loads(state))
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = pickle.loads(state)
    else:
        generator.set_state(sys.modules["torch"].from_numpy(pickle.loads(state)))


def state_from(generator: Generator, seed: int) -> bytes:
    """Return the state that such a generator has after this seed. Seeding it would make it pass for seeded."""
    if isinstance(generator, random.Random):
        return state_of(random.Random(seed))
    if isinstance(generator, np.random.RandomState):
        return state_of(np.random.RandomState(type(_bits(generator))(seed)))
    if isinstance(generator, np.random.BitGenerator):
        return state_of(type(generator)(seed))
    return state_of(type(generator)(generator.device).manual_seed(seed))


def may_be_seeded(generator: Generator) -> bool:
    """Return False only if it is known to have its seed from the system. Python's own keep no record of that."""
    if isinstance(generator, random.Random):
        return True
    if is_a(generator, "torch", "Generator"):
        return generator.initial_seed() < _LARGEST_TYPED_SEED
    entropy = getattr(_bits(generator).seed_seq, "entropy", None)
    return not isinstance(entropy, int) or entropy < _LARGEST_TYPED_SEED


def _bits(generator: Generator) -> np.random.BitGenerator:
    return generator._bit_generator if isinstance(generator, np.random.RandomState) else generator
