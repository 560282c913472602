"""Does the profile's estimate of workers hold? Its throughput against that of 1, 2 and 4 real worker processes.

The pipeline waits for each example, as for a remote file, so workers can scale past the machine's cores.

    python benchmarks/workers.py
"""

import sys
import time

import tensorflow as tf

from dsource.cli.service_option import serving
from dsource.inputs import open_inputs
from dsource.profiling import profile

WAIT_MICROSECONDS = 20_000
BATCH_SIZE = 8
BATCHES_PER_WORKER = 60
TOLERANCE = 0.2


def fetch(index: tf.Tensor) -> tf.data.Dataset:
    """Workers run no Python, and TensorFlow's only op that waits is a dataset."""
    slow = tf.raw_ops.SleepDataset(
        input_dataset=tf.data.experimental.to_variant(tf.data.Dataset.from_tensors(index)),
        sleep_microseconds=WAIT_MICROSECONDS // 2,  # It sleeps before the element and again before its end.
        output_types=[tf.int64],
        output_shapes=[[]],
    )
    return tf.data.experimental.from_variant(slow, tf.TensorSpec((), tf.int64))


def waiting_pipeline(batches: int) -> tf.data.Dataset:
    indices = tf.data.Dataset.range(batches * BATCH_SIZE).shuffle(batches * BATCH_SIZE)
    return indices.flat_map(fetch).map(lambda index: (tf.fill([28, 28], index), index)).batch(BATCH_SIZE)


def batches_per_second(workers: int) -> float:
    """Over one whole epoch, its start and end included, in which each example must arrive once."""
    batches = BATCHES_PER_WORKER * workers
    with serving(None, workers) as serve:
        assert serve
        with open_inputs(waiting_pipeline(batches)) as inputs:
            dataset = serve(inputs).dataset
        next(iter(dataset))  # A process's first iterator loads much that later ones find ready.
        start = time.perf_counter()
        seen = [index for _, indices in dataset.as_numpy_iterator() for index in indices]
        seconds = time.perf_counter() - start
    if sorted(seen) != list(range(batches * BATCH_SIZE)):
        sys.exit(f"With {workers} workers, the epoch did not hold each example once.")
    return batches / seconds


def main() -> None:
    report = profile(lambda: waiting_pipeline(BATCHES_PER_WORKER * 4), step_time="20ms", duration=4)
    assert report.scaling
    print(f"One process: {report.step_ms.input:.1f} ms a batch. A 20 ms step needs {report.scaling.workers} workers.")
    print("workers  estimated/s  measured/s  estimate / measured")
    ratios = []
    for workers in (1, 2, 4):
        estimated, measured = workers * 1000 / report.step_ms.input, batches_per_second(workers)
        ratios.append(estimated / measured)
        print(f"{workers:7}  {estimated:11.1f}  {measured:10.1f}  {ratios[-1]:19.2f}")
    if any(abs(ratio - 1) > TOLERANCE for ratio in ratios):
        sys.exit(f"An estimate is off by more than {TOLERANCE:.0%}.")


if __name__ == "__main__":
    main()
