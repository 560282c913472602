"""Adding Gaussian noise so that its rounding gives nothing away, on any backend and device.

Floats drawn as noise have gaps, which a sum shifts, so the last bits of a noisy sum can tell what it was (Mironov
2012). Here the sum is rounded to a fine grid, and gets a whole number of cells as noise (as in Google's "Secure Noise
Generation", 2020). Both are exact floats, so the result is a function of their exact total: of the Gaussian mechanism
on real numbers, rounded down. The accounting of that mechanism holds for it.
"""

import math
from typing import NamedTuple

import keras
import numpy as np

from dsource.nest import Element

CELLS_PER_DEVIATION = 2**20
# On a finer grid, a sum could overflow float32.
_FINEST_CELL = 2.0**-80
# A sum is up to `terms` clip norms long. This allows two sums an error of four roundings of that length each.
_ERROR_OF_ADDING = 8 * 2.0**-24


class Grid(NamedTuple):
    """Numbers, or tensors of one number, that turn a sum into cells and back."""

    cells_per_unit: Element
    cell: Element

    @classmethod
    def for_sum(cls, size: int, sensitivity: float, noise_multiplier: float, terms: int = 0) -> "Grid":
        """Return the grid for a sum of `size` values, which one example moves by an L2 norm of `sensitivity`.

        `terms` is about how many examples were added up in float32.
        """
        cell = max(sensitivity * noise_multiplier / CELLS_PER_DEVIATION, _FINEST_CELL)
        # Rounding can set two sums one more cell apart in each value. Shrinking them makes room for that.
        shrinking = max(0.0, 1 - cell * math.sqrt(size) / sensitivity)
        if noise_multiplier:
            shrinking /= 1 + terms * _ERROR_OF_ADDING
        return cls(np.float32(shrinking / cell), np.float32(cell))

    def noisy_cells(self, total: Element, noise: Element) -> Element:
        """Return the noisy sum, in cells. `noise` holds whole numbers of the deviation `CELLS_PER_DEVIATION`."""
        dtype = keras.backend.standardize_dtype(total.dtype)
        cells = keras.ops.floor(total * keras.ops.cast(self.cells_per_unit, dtype))
        return cells + keras.ops.cast(noise, dtype)
