"""Checksums of the weights that private training has seen, by which it notices any change that it did not make.

They guard against mistakes, not against someone who sets out to forge weights.
"""

import array
import hashlib
import weakref
from collections.abc import Iterable, Sequence

import keras
import numpy as np

from dsource.keras_compat import all_layers, own_weights
from dsource.nest import Element

# An odd number of words, so that changing every sign changes their sum.
_RUN_BYTES = 8 * 255


class _History:
    """The states of one layer's own weights. Training may go back to any of them, as early stopping does."""

    def __init__(self) -> None:
        self.checksums = array.array("Q")
        self.is_binding = False  # Until it is, other weights may still be taken as a public starting point.
        self.expects_change = False

    def holds(self, checksum: int) -> bool:
        return checksum in self.checksums[-1:] or checksum in self.checksums

    def add(self, checksum: int) -> None:
        if checksum not in self.checksums[-1:]:
            self.checksums.append(checksum)


_HISTORIES: "weakref.WeakKeyDictionary[keras.Layer, _History]" = weakref.WeakKeyDictionary()


class SeenWeights:
    """The histories of all of a network's layers that have weights, frozen ones too."""

    def __init__(self, network: keras.Layer) -> None:
        self._layers: list[tuple[_History, list[keras.Variable]]] = []
        self._with_adapters = [layer for layer in all_layers(network) if getattr(layer, "lora_enabled", False)]
        for layer in all_layers(network):
            own = own_weights(layer)
            if own:
                self._layers.append((_HISTORIES.setdefault(layer, _History()), own))

    def start(self) -> None:
        """Note the weights of the layers that have no history yet."""
        for history, variables in self._layers:
            if not history.checksums:
                history.add(_checksum(variables))

    def bind(self) -> None:
        """From now on, take no unseen weights as public in the layers that have a history."""
        for history, _ in self._layers:
            if history.checksums:
                history.is_binding = True

    def take_as_public(self) -> bool:
        """Bind all layers, and accept the weights of those that were not bound. Return whether any were unseen."""
        is_new = False
        for history, variables in self._layers:
            if not history.is_binding:
                checksum = _checksum(variables)
                is_new |= bool(history.checksums) and not history.holds(checksum)
                history.add(checksum)
                history.is_binding = True
        return is_new

    def expect_change(self) -> None:
        """Let the next check accept whatever it finds. Only private steps may run in between."""
        for history, _ in self._layers:
            history.expects_change = history.is_binding

    def are_known(self) -> bool:
        """Return whether the weights of every bound layer are ones that have been seen, or were expected."""
        are_known = True
        for history, variables in self._layers:
            if not history.is_binding:
                continue
            checksum = _checksum(variables)
            if history.expects_change:
                history.add(checksum)
                history.expects_change = False
            are_known &= history.holds(checksum)
        return are_known

    def checksums(self) -> list[int]:
        return [_checksum(variables) for _, variables in self._layers]

    def saved_checksums(self) -> list[int]:
        """Return those that the present weights may have once they are saved and loaded.

        Keras saves a layer with its LoRA factors merged into the kernel, and sets the factors to zero on loading.
        """
        checksums = self.checksums()
        for layer in self._with_adapters:
            store: dict[str, Element] = {}
            layer.save_own_variables(store)
            factors = [np.zeros(own.shape, own.dtype) for own in own_weights(layer) if own.name.startswith("lora_")]
            checksums += [_checksum(store.values()), _checksum([*store.values(), *factors])]
        return checksums

    def allow(self, checksums: Sequence[int]) -> None:
        """Accept the weights of a file that is being loaded, in whichever layers they end up."""
        for history, _ in self._layers:
            history.checksums[:0] = array.array("Q", checksums)


def _checksum(variables: Iterable[keras.Variable]) -> int:
    """Return 64 bits that depend on every value, but not on the variables' order, which freezing may change."""
    digest = hashlib.blake2b(b"".join(sorted(map(_condensed, variables))), digest_size=8)
    return int.from_bytes(digest.digest(), "little")


def _condensed(variable: keras.Variable) -> bytes:
    """Return sums over runs of the variable's bytes. That is several times faster than hashing them all."""
    values = np.asarray(keras.ops.convert_to_tensor(variable))
    if values.dtype.hasobject:
        return repr(values.tolist()).encode()
    if values.dtype.kind == "i":  # What TensorFlow holds in 64 bits, JAX loads into 32.
        values = values.astype(np.int64)
    data = np.ravel(values).view(np.uint8)
    whole = len(data) - len(data) % _RUN_BYTES
    runs = data[:whole].view(np.uint64).reshape(-1, _RUN_BYTES // 8)
    return runs.sum(axis=1).tobytes() + data[whole:].tobytes()
