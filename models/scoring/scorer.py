"""Each example's loss and squared gradient norm, averaged over checkpoints in one pass over the data."""

import itertools
from collections.abc import Iterable, Sequence

import keras
import numpy as np
from tqdm import tqdm

from dsource import DsourceError, elements
from dsource.keras_compat import CompiledLoss, compiled_loss
from dsource.models.backend import Measurer, own_errors_unwrapped
from dsource.models.methods import MEMORY_LIMIT
from dsource.models.scoring.checkpoints import Weights
from dsource.models.scoring.reading import in_chunks
from dsource.models.scoring.table import RANKINGS, Scores, highest_first
from dsource.models.training.compiling import loss_has_value
from dsource.nest import Batch, Element
from dsource.reading import pulse, working


def check_has_example_losses(network: keras.Model) -> None:
    if network.loss is None or type(network).compute_loss is not keras.Model.compute_loss:
        raise DsourceError(
            "The model computes its own loss for a whole batch, so an example has none. Compile it with a loss."
        )
    if not loss_has_value(network):
        raise DsourceError("The model's PythonLoss has a gradient but no value, so it cannot rank. Give it `value`.")


class Scorer:
    """Measures as in inference, since dropout would only add noise to a score. It changes the network's weights."""

    def __init__(
        self, network: keras.Model, checkpoints: Sequence[Weights], *, by: str, keep: int, total: int | None
    ) -> None:
        self._network, self._checkpoints, self._by, self._keep, self._total = network, checkpoints, by, keep, total
        loss, variables = compiled_loss(network) or CompiledLoss(None), network.trainable_variables
        self._measurer = Measurer(network, loss, variables, training=False, method="auto", memory_limit=MEMORY_LIMIT)

    def __call__(self, batches: Iterable[Element]) -> tuple[Scores, dict[int, Element]]:
        """Return the scores, and the `keep` highest examples themselves by index."""
        means, classes = [], []
        top: list[tuple[float, int, Element, int]] = []  # score, index, batch and row, in the order of the indices
        start = 0
        bar = tqdm(total=self._total, desc="Scoring", unit=" examples", unit_scale=True, leave=False, disable=None)
        with bar:
            for chunk in in_chunks(batches):
                with working(), own_errors_unwrapped():
                    chunk_means, chunk_classes = self._score_chunk(chunk, bar)
                means += chunk_means
                classes += chunk_classes
                for batch, mean in zip(chunk, chunk_means, strict=True):
                    values = mean[RANKINGS.index(self._by)]
                    top += [(values[row], start + row, batch, row) for row in self._highest(values)]
                    top = [top[place] for place in self._highest([score for score, *_ in top])]
                    start += len(values)
        if not start:
            raise elements.empty_error()
        loss, self_influence = np.concatenate(means, axis=1)
        examples = {index: _example(batch, row) for _, index, batch, row in top}
        known = [part for part in classes if part is not None]
        if len(known) < len(classes):
            return Scores(loss, self_influence), examples
        return Scores(loss, self_influence, np.concatenate(known)), examples

    def _highest(self, scores: Sequence[float] | np.ndarray) -> list[int]:
        return sorted(highest_first(np.asarray(scores))[: self._keep].tolist())

    def _score_chunk(self, chunk: list[Element], bar: tqdm) -> tuple[list[np.ndarray], list[np.ndarray | None]]:
        """Return each batch's mean scores, of shape (2, examples), and its classes at the last checkpoint."""
        totals = [np.zeros((2, elements.batch_length(batch) or 0)) for batch in chunk]
        classes = []
        for weights in self._checkpoints:
            self._network.set_weights(weights)
            for batch, total in zip(chunk, totals, strict=True):
                losses, norms, outputs = self._measurer.losses_norms_and_outputs(elements.unpack(batch))
                pulse()  # After Ctrl-C this ends the work, before it changes the weights again.
                total += np.asarray(losses), np.square(np.asarray(norms), dtype=np.float64)
                bar.update(len(losses) / len(self._checkpoints))
                if weights is self._checkpoints[-1]:
                    classes.append(_classes(elements.unpack(batch)[1], outputs))
        return [total / len(self._checkpoints) for total in totals], classes


def _classes(labels: Element, outputs: Element) -> np.ndarray | None:
    """Return rows of (label, prediction), if there is one class per example and one output per class."""
    if not isinstance(labels, np.ndarray) or not keras.ops.is_tensor(outputs) or len(outputs.shape) != 2:
        return None
    examples, width = outputs.shape
    if width < 2 or labels.dtype.kind not in "biuf":
        return None
    if labels.shape == (examples, width) and labels.min() >= 0 and np.allclose(labels.sum(axis=1), 1, atol=0.01):
        labels = labels.argmax(axis=1)
    if labels.size != examples or (labels != np.round(labels)).any():
        return None
    return np.stack([labels.ravel().astype(np.int64), np.argmax(np.asarray(outputs), axis=1)], axis=1)


def _example(batch: Batch, row: int) -> Element:
    return next(itertools.islice(elements.examples_in(batch), row, None))
