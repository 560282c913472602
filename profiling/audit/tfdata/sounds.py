"""The sample rates of the WAV files that a tf.data pipeline decodes, and whether its graph uses them."""

import contextlib
import wave
from collections import Counter

import numpy as np
import tensorflow as tf

from dsource import nest
from dsource.pipeline.stage import Stage
from dsource.profiling.audit.tfdata.graph import as_tf

_MOST_FILES = 2000


def decoding_stage(root: Stage) -> tuple[Stage, bool] | None:
    """Return the stage that decodes WAV files, and whether any op takes the rate that it finds."""
    for stage in root.walk(inner=True):
        for function in as_tf(stage).functions:
            decoders = [node.name for node in function.nodes if node.op == "DecodeWav"]
            if decoders:
                rates = {f"{name}:{output}" for name in decoders for output in ("1", "sample_rate:0")}
                return stage, any(rates.intersection(node.input) for node in function.nodes)
    return None


def rates_of_files(decoder: Stage) -> Counter[int]:
    """Read the headers of the files that the pipeline's sources name."""
    rates: Counter[int] = Counter()
    for source in decoder.walk():
        if source.kind != "from_tensor_slices" or not source.stated_length:
            continue
        for names in nest.flatten(next(iter(source.dataset.batch(int(source.stated_length))))):
            if names.dtype != tf.string or not isinstance(names, tf.Tensor):
                continue
            for name in np.random.default_rng(0).permutation(names.numpy().ravel())[:_MOST_FILES]:
                with contextlib.suppress(OSError, EOFError, ValueError, wave.Error), open(name, "rb") as file:  # noqa: PTH123
                    rates[wave.Wave_read(file).getframerate()] += 1
    return rates
