"""Fixed features of pictures, on which a linear model learns far more than a network does under the same noise.

They are a scattering transform (Bruna and Mallat 2013), as Tramèr and Boneh (ICLR 2021) use it for private training:
the strengths of oriented waves, and of waves in those strengths. Nothing in it comes from any data.
"""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
from keras import ops

from dsource import DsourceError
from dsource.models.backend import compiled
from dsource.nest import Element

SIDE = 32
_DIRECTIONS, _TAPS = 8, 7
_AT_ONCE = 128


@dataclasses.dataclass(frozen=True)
class PictureEncoder:
    """Takes pictures of any size, and works on them at `side` × `side`, which is a multiple of 4."""

    side: int
    channels: int

    @property
    def width(self) -> int:
        brightness = 1 + 2 * _DIRECTIONS + _DIRECTIONS**2
        colour = 1 + _DIRECTIONS
        return (self.side // 4) ** 2 * (brightness + (self.channels - 1) * colour)

    def __call__(self, pictures: Element) -> np.ndarray:
        """Return a row of unit length for each picture, whatever the scale of its pixels."""
        pictures = np.asarray(pictures)
        if pictures.ndim == 3:
            pictures = pictures[..., None]
        if pictures.ndim != 4 or pictures.shape[3] > 4:
            raise DsourceError(f"The model takes a batch of pictures with the channels last, not {pictures.shape}.")
        rows = np.empty((len(pictures), self.width), np.float32)
        for start in range(0, len(rows), _AT_ONCE):
            part = pictures[start : start + _AT_ONCE]
            filled = np.zeros((_AT_ONCE, *part.shape[1:]), np.float32)  # One shape is compiled once.
            filled[: len(part)] = part
            rows[start : start + _AT_ONCE] = np.asarray(_compiled(self)(filled))[: len(part)]
        return rows

    def _features(self, pictures: Element) -> Element:
        if pictures.shape[1:3] != (self.side, self.side):
            size = self.side, self.side
            pictures = ops.image.resize(pictures, size, antialias=True, data_format="channels_last")
        pictures = pictures[..., :3] if pictures.shape[3] >= 3 else ops.repeat(pictures[..., :1], 3, -1)
        pictures /= ops.max(ops.abs(pictures), (1, 2, 3), keepdims=True) + 1e-30
        brightness = ops.mean(pictures, -1, keepdims=True)
        halved, fine = _halved(brightness), _halved(_waves(brightness))
        groups = [
            _balanced(halved, (), 0.25),
            _balanced(fine, (0.6,), 0.5),
            _balanced(_waves(halved), (0.6,), 0.5),
            _balanced(_waves(fine), (0.5, 0.7), 0.66),
        ]
        if self.channels == 3:
            colour = _halved(pictures[..., ::2] - brightness)
            groups += [_balanced(colour, (), 0.4), _balanced(_waves(colour), (0.6,), 0.3)]
        return _unit_rows(ops.concatenate(groups, 1))


def _waves(maps: Element) -> Element:
    """Return the strength of each direction's wave in each map."""
    _, height, width, count = maps.shape
    single = ops.reshape(ops.transpose(maps, (0, 3, 1, 2)), (-1, height, width, 1))
    even, odd = (ops.conv(single, part, padding="same", data_format="channels_last") for part in _wavelets())
    strengths = ops.reshape(ops.sqrt(even * even + odd * odd), (-1, count, height, width, _DIRECTIONS))
    return ops.reshape(ops.transpose(strengths, (0, 2, 3, 1, 4)), (-1, height, width, count * _DIRECTIONS))


def _halved(maps: Element) -> Element:
    return ops.average_pool(maps, 2, strides=2, data_format="channels_last")


def _balanced(maps: Element, shares: tuple[float, ...], length: float) -> Element:
    """Return pooled maps as rows of this length, without most of what their entries have in common.

    Such parts hold much of the length, and so of the clip norm, but tell little. The maps' last axes run over
    directions, and `shares` says how much of the mean along each is taken off.
    """
    maps = _halved(maps)
    maps = ops.sign(maps) * ops.sqrt(ops.abs(maps))
    maps -= ops.mean(maps, (1, 2, 3), keepdims=True)
    maps -= 0.5 * ops.mean(maps, (1, 2), keepdims=True)
    maps = ops.reshape(maps, (maps.shape[0], -1, *[_DIRECTIONS] * len(shares)))
    for axis, share in enumerate(shares, 2):
        maps -= share * ops.mean(maps, axis, keepdims=True)
    return length * _unit_rows(ops.reshape(maps, (maps.shape[0], -1)))


def _unit_rows(rows: Element) -> Element:
    return rows / ops.sqrt(ops.sum(rows * rows, 1, keepdims=True) + 1e-6)


@functools.cache
def _wavelets() -> tuple[np.ndarray, np.ndarray]:
    """Return the real and imaginary parts of Morlet wavelets, as kernels."""
    down, right = np.mgrid[:_TAPS, :_TAPS][..., None] - _TAPS // 2
    angles = np.arange(_DIRECTIONS) * np.pi / _DIRECTIONS
    across, along = down * np.cos(angles) + right * np.sin(angles), right * np.cos(angles) - down * np.sin(angles)
    envelope = np.exp(-(across**2 + (along / 2) ** 2) / (2 * 0.8**2))
    envelope /= envelope.sum((0, 1))
    wave = np.exp(0.75j * np.pi * across)
    wavelets = (envelope * (wave - (envelope * wave).sum((0, 1))))[:, :, None]
    return wavelets.real.astype(np.float32), wavelets.imag.astype(np.float32)


@functools.lru_cache(4)
def _compiled(encoder: PictureEncoder) -> Callable[[np.ndarray], Element]:
    return compiled(encoder._features)
