"""Layers that take a vocabulary or statistics from the data: finding them, and giving them private ones."""

import collections
import hashlib
from collections.abc import Iterable, Sequence

import keras
import numpy as np
from keras import layers
from scipy import stats

from dsource import DsourceError, keras_compat
from dsource.models import keras_parts
from dsource.models.privacy import settings, statistics
from dsource.models.privacy.accounting import Budget
from dsource.models.privacy.ledger import Ledger, Record
from dsource.models.privacy.randomness import Randomness
from dsource.models.privacy.sampling import numbered_groups
from dsource.nest import Element

# Of delta, for the chance that a rare word gets into one vocabulary. A network may have dozens.
_SHARE_OF_DELTA = 0.01


def private_adapt(layer: keras.Layer, data: Element, *, epsilon: float, groups: Element = None) -> None:
    """Do what `layer.adapt(data)` does, but with noise, and enter that in the layer's privacy ledger.

    A `PrivateModel` around the layer counts the cost in its own epsilon and target.

    Args:
        layer: A `TextVectorization`, `StringLookup`, `IntegerLookup`, `Normalization` or `Discretization`.
        data: An array with one row for each training example.
        epsilon: What this alone costs. The less it is, the commoner a word must be to get in.
        groups: One id for each row, as for `PrivateModel.fit`.
    """
    epsilon, data = settings.checked_positive("epsilon", epsilon), _as_rows(data)
    units = np.arange(len(data)) if groups is None else numbered_groups(groups, len(data))
    population = int(units.max()) + 1
    delta = settings.default_delta(population)
    record = Record(1.0, steps=1, population=population, unit=settings.ROW if groups is None else settings.GROUP)
    if isinstance(layer, layers.Normalization | layers.Discretization):
        record.steps, record.purpose = statistics.MOMENT_STEPS, f"the statistics of {layer.name}"
        learn = _learn_moments
    elif isinstance(keras_parts.lookup_of(layer), keras_parts.LOOKUPS):
        record.delta, record.purpose = _SHARE_OF_DELTA * delta, f"the vocabulary of {layer.name}"
        learn = _learn_vocabulary
    else:
        raise DsourceError(
            f"private_adapt cannot adapt a {type(layer).__name__}. It takes TextVectorization, StringLookup, "
            "IntegerLookup, Normalization and Discretization."
        )
    budget = Budget(epsilon, delta - record.delta, "pld")
    record.noise_multiplier = budget.least_noise(sampling_rate=1.0, steps=record.steps, microbatched=False)
    Ledger(layer).add(record)
    learn(layer, data, units, record)
    record.statistics = _digest(keras_parts.lookup_of(layer))


def unaccounted_layers(network: keras.Layer, public: bool | Sequence[str]) -> list[keras.Layer]:
    """Return the layers with statistics that are neither in the ledger nor `public`, which is True or lists names."""
    if public is True:
        return []
    every = keras_compat.all_layers(network)
    adaptable = [layer for layer in every if callable(getattr(layer, "adapt", None))]
    declared = [keras_compat.all_layers(layer) for layer in every if public and layer.name in public]
    settled = set(map(id, keras.tree.flatten(declared)))
    found = []
    for layer in adaptable:  # Outer layers come first, so a TextVectorization speaks for the lookup in it.
        if id(layer) not in settled and not _is_accounted_for(layer):
            found.append(layer)
        settled.add(id(keras_parts.lookup_of(layer)))
    return found


def adapted_error(found: Sequence[keras.Layer]) -> DsourceError:
    names = [layer.name for layer in found]
    return DsourceError(
        f"{', '.join(map(repr, names))} holds what adapt() may have taken from the data, without noise, and would be "
        "saved with the model. Make the layer anew, and call dsource.models.private_adapt(layer, data, epsilon=0.5) in "
        f"place of adapt. If its statistics come from public data, pass public_statistics={names}."
    )


def _is_accounted_for(layer: keras.Layer) -> bool:
    if not type(layer).adapt.__module__.startswith("keras."):
        return False  # What a layer of the user's has learnt cannot be told.
    digest = _digest(keras_parts.lookup_of(layer))
    return digest is None or digest in Ledger(layer).statistics()


def _digest(layer: keras.Layer) -> str | None:
    learnt = keras_parts.learnt_statistics(layer)
    if learnt is None:
        return None
    return hashlib.sha256("\0".join(map(str, learnt)).encode()).hexdigest()[:32]


def _as_rows(data: Element) -> np.ndarray:
    rows = np.asarray(data)
    if not rows.ndim or not len(rows):
        raise DsourceError("private_adapt takes an array with one row for each example, and no data set of batches.")
    return rows


def _learn_vocabulary(layer: keras.Layer, data: np.ndarray, units: np.ndarray, record: Record) -> None:
    lookup = keras_parts.lookup_of(layer)
    rows: Iterable[Sequence[object]] = data.reshape(len(data), -1).tolist()
    if lookup is not layer:
        rows = keras_parts.tokens_of(layer, data)
    tokens: dict[int, list[object]] = collections.defaultdict(list)
    for unit, row in zip(units.tolist(), rows, strict=True):
        tokens[unit] += [token.decode(lookup.encoding) if isinstance(token, bytes) else token for token in row]
    counts = statistics.common_keys(tokens.values(), record.noise_multiplier, record.delta, Randomness())
    vocabulary = [token for token in counts if token not in (lookup.mask_token, lookup.oov_token)]
    if lookup.max_tokens:
        has_mask = lookup.mask_token is not None and lookup.output_mode == "int"
        vocabulary = vocabulary[: lookup.max_tokens - lookup.num_oov_indices - has_mask]
    if not vocabulary:
        raise DsourceError(
            f"No token is common enough to show above the noise in {record.population:,} examples. Raise epsilon, "
            "give the layer a public vocabulary, or use Hashing."
        )
    weights = None
    if lookup.output_mode == "tf_idf":
        weights = np.log1p(record.population / (1 + np.array([counts[token] for token in vocabulary])))
    layer.set_vocabulary(vocabulary, weights)


def _learn_moments(layer: keras.Layer, data: np.ndarray, units: np.ndarray, record: Record) -> None:
    kept = sorted(axis % data.ndim for axis in getattr(layer, "axis", ()))
    shape = [data.shape[axis] for axis in kept]
    columns = np.moveaxis(data, kept, range(-len(kept), 0)).reshape(-1, int(np.prod(shape))).astype(float)
    units = np.repeat(units, len(columns) // len(data))
    means, deviations = statistics.noisy_moments(columns, record.noise_multiplier, Randomness(), units)
    if np.isnan(means).all():
        raise DsourceError(
            f"{record.population:,} examples are too few to show their scale above the noise. Raise epsilon, or give "
            "the layer public numbers."
        )
    means, deviations = np.nan_to_num(means), np.nan_to_num(deviations, nan=1.0)
    if isinstance(layer, layers.Discretization):
        layer.reset_state()
        shares = np.arange(1, layer.num_bins) / layer.num_bins
        layer.bin_boundaries = stats.norm.ppf(shares, means[0], deviations[0]).tolist()
        return
    if not layer.built:
        layer.build(data.shape)
    layer.adapt_mean.assign(means.reshape(shape))
    layer.adapt_variance.assign(np.square(deviations).reshape(shape))
    layer.finalize_state()
