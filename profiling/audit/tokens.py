"""How a sequence of target ids lies to the input ids, and whether the model can see the id that it is to predict."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from dsource.elements import to_array
from dsource.usercode import Line

if TYPE_CHECKING:
    import keras
    import torch

_SHIFTS = (0, 1, 2)
_LEAST_PLACES, _LEAST_STEPS = 16, 4


@dataclass(frozen=True)
class TokenTargets:
    shift: int  # the target at each place is the input id so many places on
    can_copy: bool | None  # whether the prediction there draws on that id; None if that could not be tried
    line: Line | None = None


def shift_between(ids: np.ndarray, targets: np.ndarray, counts: np.ndarray) -> int | None:
    """Return how many places on the input has each target that `counts`. All three are (examples, steps)."""
    shares = []
    for shift in _SHIFTS:
        length = min(targets.shape[1], ids.shape[1] - shift)
        is_same = (targets[:, :length] == ids[:, shift : shift + length])[counts[:, :length]]
        shares.append(is_same.mean() if is_same.size >= _LEAST_PLACES else 0)
    second, best = np.sort(shares)[-2:]
    # Padding matches at any shift.
    return int(np.argmax(shares)) if best > 0.9 and 1 - best < 0.2 * (1 - second) else None


def compare_with_inputs(
    predicted: "torch.Tensor", target: "torch.Tensor", ignored: int, embedded: list[tuple[Any, Any]], line: Line | None
) -> list[TokenTargets]:
    """Compare the targets of a PyTorch loss with each set of ids that was embedded, and return the most shifted.

    An encoder may well be given the targets, as long as its decoder has them a step late.
    """
    found = []
    for ids, vectors in embedded:
        if ids.ndim != 2:
            continue
        for is_time_first in (False, True):
            inputs = to_array(ids.T if is_time_first else ids)
            steps, rest = divmod(target.numel(), max(len(inputs), 1))
            if rest or steps < _LEAST_STEPS or not 0 <= inputs.shape[1] - steps <= _SHIFTS[-1]:
                continue
            flat = np.arange(target.numel())
            places = flat.reshape(steps, -1).T if is_time_first else flat.reshape(-1, steps)
            targets = to_array(target).ravel()[places]
            counts = (targets >= 0) & (targets != ignored)
            shift = shift_between(inputs, targets, counts)
            if shift is None:
                continue
            example, step = _middle_place(counts[:, : inputs.shape[1] - shift])
            logits = predicted.movedim(1, -1).reshape(-1, predicted.shape[1])[places[example, step]]
            effects = _effects(logits.float().square().sum(), vectors)
            can_copy = None
            if effects is not None:
                can_copy = _can_copy(effects.T if is_time_first else effects, example, step, shift)
            found.append(TokenTargets(shift, can_copy, line))
    return sorted(found, key=lambda each: (each.shift != 1, not each.can_copy))[:1]


def _middle_place(counts: np.ndarray) -> tuple[int, int]:
    example = int(counts.sum(axis=1).argmax())
    steps = np.flatnonzero(counts[example])
    return example, int(steps[len(steps) // 3])  # Padding that counts is at the end.


def _effects(output: "torch.Tensor", vectors: "torch.Tensor") -> np.ndarray | None:
    """Return how strongly each embedded id moves the output. The parameters' gradients stay as they are."""
    import torch

    if not vectors.requires_grad:
        return None
    (gradient,) = torch.autograd.grad(output, vectors, retain_graph=True, allow_unused=True)
    return None if gradient is None else to_array(gradient.float().norm(dim=-1))


def _can_copy(effects: np.ndarray, example: int, step: int, shift: int) -> bool:
    effect, strongest = effects[example, step + shift], effects[example].max()
    if not shift:  # An autoencoder sees all its ids too, but has no short way from each to its own place.
        return bool(effect > 0.5 * strongest)
    others = np.delete(effects, example, axis=0)
    through_batch_statistics = others.max() if others.size else 0
    return bool(effect > max(1e-4 * strongest, 3 * through_batch_statistics))


def keras_can_copy(model: "keras.Model", ids: np.ndarray, shift: int) -> bool | None:
    """Change one id in each of a few copies of an example, and see which changes move the prediction at one place."""
    example, step = _middle_place(ids[:, : ids.shape[1] - shift] > 0)
    row = ids[example]
    changed = np.unique([0, step // 2, step, step + shift, np.flatnonzero(row > 0)[-1]])
    batch = np.repeat(row[None], 1 + len(changed), axis=0)
    common = np.unique(ids[ids > 0])[:2]
    batch[1 + np.arange(len(changed)), changed] = np.where(row[changed] == common[0], common[-1], common[0])
    try:
        outputs = to_array(model(batch, training=False)).astype(float)[:, step].reshape(len(batch), -1)
    except Exception:  # The model is the user's, and may want other inputs too.
        return None
    effects = np.zeros((1, len(row)))
    effects[0, changed] = np.abs(outputs[1:] - outputs[0]).max(axis=1)
    return _can_copy(effects, 0, step, shift)
