"""Every rewrite is applied wherever it offers itself, with no sample check to catch its mistakes."""

import functools

import numpy as np
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from dsource.pipeline.tfdata.stage import read_pipeline
from dsource.profiling.audit.structural import structural_findings
from dsource.profiling.tuning.tfdata.plan import deliverable
from dsource.profiling.tuning.tfdata.rewrites import REWRITES
from dsource.profiling.tuning.tfdata.verify import differs_in_structure

Dataset = tf.data.Dataset
ROWS = np.random.default_rng(0).uniform(size=(13, 3, 3)).astype("float32")


def copies(x, y):
    return Dataset.range(y % 3).map(lambda i: (x + tf.cast(i, tf.float32), y))


def in_python(x, y):
    return tf.ensure_shape(tf.numpy_function(np.negative, [x], tf.float32), (3, 3)), y


STAGES = {
    "scale": lambda ds: ds.map(lambda x, y: (x * 2, y)),
    "centre": lambda ds: ds.map(lambda x, y: (tf.transpose(x) - tf.reduce_max(x), y)),
    "relabel": lambda ds: ds.map(lambda x, y: (x + 1, y * 5 % 13), num_parallel_calls=1),
    "python": lambda ds: ds.map(in_python),
    "by label": lambda ds: ds.filter(lambda x, y: y % 4 > 0),
    "by value": lambda ds: ds.filter(lambda x, y: x[0, 1] > x[1, 0]),
    "shuffle": lambda ds: ds.shuffle(5, seed=1),
    "shuffle once": lambda ds: ds.shuffle(5, seed=2, reshuffle_each_iteration=False),
    "interleave": lambda ds: ds.interleave(copies, cycle_length=3),
    "flat_map": lambda ds: ds.flat_map(copies),
    "zip": lambda ds: Dataset.zip(ds, Dataset.range(11).map(lambda i: i * i)).map(lambda e, i: (e[0], e[1] + i)),
    "repeat": lambda ds: ds.repeat(2),
    "take": lambda ds: ds.take(9),
    "skip": lambda ds: ds.skip(2),
    "prefetch": lambda ds: ds.prefetch(2),
}
ENDINGS = {
    "batch": lambda ds: ds.batch(3),
    "whole batches": lambda ds: ds.batch(3, drop_remainder=True),
    "padded": lambda ds: ds.padded_batch(4),
}


def findings(dataset):
    return {finding.code for finding in structural_findings(read_pipeline(dataset), "train")}


@given(
    st.lists(st.sampled_from(list(STAGES)), min_size=2, max_size=5), st.sampled_from(list(ENDINGS)), st.integers(0, 3)
)
def test_rewrites_keep_the_elements_and_add_no_finding(bench, names, ending, choice):
    def build():
        source = Dataset.from_tensor_slices((ROWS, np.arange(13)))
        return ENDINGS[ending](functools.reduce(lambda ds, name: STAGES[name](ds), names, source))

    with bench.search(build, cache_python=choice == 0) as search:
        plan = search.original
        for openings in REWRITES.values():
            _, variants = next(openings(plan, search.situation), (None, ()))
            allowed = [p for p in variants if not differs_in_structure(plan, p)]
            plan = allowed[choice % len(allowed)].plan if allowed else plan
    assert plan is not search.original or names[-1] == "prefetch"
    bench.assert_same(build(), deliverable(plan))
    assert findings(deliverable(plan)) <= findings(build())
