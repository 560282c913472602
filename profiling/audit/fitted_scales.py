"""Numbers that were scaled by statistics of their own split.

A scaler leaves the data that it was fitted to with exactly its range, or exactly its mean and deviation. Other data
that it scales only comes near them.
"""

from dataclasses import dataclass

import numpy as np
import scipy

from dsource.nest import KeyPath
from dsource.profiling.audit.epoch import Epoch, path_name

_LEAST_DISTINCT = 16
_BY_CHANCE = 3e-4


@dataclass(frozen=True)
class _Channel:
    """One quantity: a column of a table, or a channel of windows."""

    name: str
    trained: np.ndarray  # some of its values in train
    steps: np.ndarray  # all of them in eval, as (examples, steps)
    later: np.ndarray  # the values of a label that continues it


def fitted_to_eval(train: Epoch, held_out: Epoch) -> str | None:
    """Return a sentence on the statistics that eval has too exactly, or None."""
    if not held_out.complete or held_out.originals.count < held_out.count:
        return None
    targets = train.sample.target_paths
    paths = [path for path in held_out.originals.paths if path[0] != "weights" and path not in train.sample.pictures]
    features = [channel for path in paths if path not in targets for channel in _channels(train, held_out, path)]
    labels = [channel for path in paths if path in targets for channel in _channels(train, held_out, path)]
    tests = {_has_own_range: "fill exactly train's range", _has_own_moments: "have exactly mean 0 and deviation 1"}
    for channels in (features, labels):
        for test, what in tests.items():
            found = test(channels)
            if found:
                names = found[0].name + f" and {len(found) - 1:,} more" * (len(found) > 1)
                return f"The eval values of {names} {what}, which only a scaler that was fitted to eval itself gives."
    return None


def _channels(train: Epoch, held_out: Epoch, path: KeyPath) -> list[_Channel]:
    ours, theirs = train.originals.dense(path), held_out.originals.dense(path)
    if ours is None or theirs is None or ours.shape[1:] != theirs.shape[1:] or theirs.dtype.kind != "f":
        return []
    if theirs.ndim > 3 or not theirs.size or not np.isfinite(theirs).all():
        return []
    ours, theirs = (_as_windows(values, like=theirs) for values in (ours, theirs))
    width = theirs.shape[2]
    later = np.empty((0, width))
    for target in held_out.sample.target_paths:
        values = held_out.originals.dense(target)
        if target != path and theirs.shape[1] > 1 and values is not None and width in (1, values.shape[-1]):
            later = values.reshape(-1, width)
    channels = []
    for column in range(min(width, 256)):
        name = path_name(path) + f"[{column}]" * (width > 1)
        channels.append(_Channel(name, ours[..., column], theirs[..., column], later[:, column]))
    return [channel for channel in channels if _is_on_other_levels(channel)]


def _as_windows(values: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Return (examples, steps, channels). Rows that go on from one another are windows of one series."""
    if values.ndim == 3:
        return values if values.shape[1] >= values.shape[2] else values.swapaxes(1, 2)
    if like.ndim == 2 and like.shape[1] > 1 and np.mean(like[1:, :-1] == like[:-1, 1:]) > 0.99:
        return values[..., None]
    return values.reshape(len(values), 1, -1)


def _is_on_other_levels(channel: _Channel) -> bool:
    """Return False for flags, and for values that train has too, as both splits do on one scale with few levels."""
    levels = np.unique(channel.steps[:, 0])
    return len(levels) >= _LEAST_DISTINCT and np.isin(levels, channel.trained[:, 0]).mean() < 0.5


def _has_own_range(channels: list[_Channel]) -> list[_Channel]:
    """Clipping, saturation and scaling each example reach the ends too, but they do so all through the data."""
    found = []
    for channel in channels:
        low = -1.0 if channel.trained.min() < -0.5 else 0.0
        if channel.trained.min() < low - 1e-6 or channel.trained.max() > 1 + 1e-6:
            continue
        gaps = [np.abs(np.concatenate([channel.steps.ravel(), channel.later]) - end).min() for end in (low, 1)]
        if max(gaps) < 3e-7 and not _piles_up(channel.steps, low) and not _piles_up(channel.trained, low):
            found.append(channel)
    return found if len(found) >= len(channels) / 2 else []


def _piles_up(steps: np.ndarray, low: float) -> bool:
    """Return whether the ends of the range come more often than its other values do."""
    values = steps[:, 0]
    usual = len(values) / len(np.unique(values))
    return max(np.sum(np.abs(values - end) < 1e-5) for end in (low, 1)) > 3 * usual - 1.5


def _has_own_moments(channels: list[_Channel]) -> list[_Channel]:
    standardized = [each for each in channels if np.abs(_errors(each.trained)).max() < 0.1]
    if not standardized:
        return []
    whole, halves = 0.0, 0.0
    for channel in standardized:
        whole += min(np.sum(_errors(values) ** 2) for values in _as_fitted(channel))
        halves += np.sum(_errors(channel.steps[: len(channel.steps) // 2]) ** 2)
    chance = scipy.stats.chi2.cdf(len(standardized[0].steps) * whole, 2 * len(standardized))
    # Examples or batches that are each standardized alone leave a half as exact as the whole.
    return standardized if chance < _BY_CHANCE and halves > 16 * whole + 1e-8 else []


def _as_fitted(channel: _Channel) -> list[np.ndarray]:
    """Return the values that a scaler may have seen: all, or those of the series that the windows were cut from."""
    steps = channel.steps
    if steps.shape[1] == 1:
        return [steps]
    return [steps, np.concatenate([steps[:, 0], steps[-1, 1:], channel.later[-1:]])]


def _errors(values: np.ndarray) -> np.ndarray:
    """Return how far the mean and the deviation are from 0 and 1, scaled so that chance moves both alike."""
    deviation = values.std(dtype=float)
    # NumPy divides by the count, and pandas and PyTorch by one less.
    errors = deviation - 1, deviation * np.sqrt(values.size / max(values.size - 1, 1)) - 1
    return np.array([values.mean(dtype=float), np.sqrt(2) * min(errors, key=abs)])
