import numpy as np
import pytest

from dsource import DataSource, nest
from dsource.errors import MissingModeError
from dsource.pipeline.tfdata.hooks import watch_call_sites
from dsource.profiling import check


class Loader:
    """Arrays in batches of 25. For training, each epoch has a new order."""

    def __init__(self, *arrays, shuffle=True):
        self.arrays, self.rng = arrays, np.random.default_rng(0) if shuffle else None

    def __iter__(self):
        count = len(nest.flatten(self.arrays)[0])
        rows = self.rng.permutation(count) if self.rng else np.arange(count)
        for start in range(0, count, 25):
            yield nest.map_structure(lambda array, part=rows[start : start + 25]: array[part], self.arrays)


@pytest.fixture
def alarms_of():
    """Return a function from the arrays of train and eval to the findings and suspicions."""

    def run(train, held_out=None):
        validation = held_out and Loader(*held_out, shuffle=False)
        audit = check(Loader(*train), validation_data=validation, duration=3600, timeout=3600)
        return audit.findings + audit.suspicions

    return run


class Kit:
    """Small labelled pictures, 400 to train on and 100 held out, and a way to check pipelines over them."""

    def __init__(self):
        rng = np.random.default_rng(0)
        self.x = (rng.random((500, 8, 8, 1)) * (rng.random((500, 8, 8, 1)) < 0.6)).astype("float32")
        self.y = rng.integers(10, size=500)

    def rows(self, rows, x=None, y=None):
        import tensorflow as tf

        parts = (self.x if x is None else x, self.y if y is None else y)
        return tf.data.Dataset.from_tensor_slices(tf.nest.map_structure(lambda part: part[rows], parts))

    def train(self, x=None, y=None):
        return self.rows(slice(400), x, y)

    def held_out(self, x=None, y=None):
        return self.rows(slice(400, None), x, y)

    def shuffled(self, x=None, y=None):
        return self.train(x, y).shuffle(400)

    @staticmethod
    def jitter(image, label):
        import tensorflow as tf

        return image + tf.random.normal(tf.shape(image), stddev=0.05), label

    @staticmethod
    def watched(build):
        with watch_call_sites():
            return build()

    def source(self, train=None, held_out=None, *, spec=None, lengths=None):
        """A source around ready batches. Either mode is sound unless given; `held_out=False` leaves out eval."""
        inputs = {"train": self.shuffled().batch(20) if train is None else train}
        if held_out is not False:
            inputs["eval"] = self.held_out().batch(20) if held_out is None else held_out

        class Source(DataSource):
            example_spec = spec

            def get_inputs(self, mode, batch_size=None):
                if mode not in inputs:
                    raise MissingModeError(f"There is no {mode} mode.")
                return inputs[mode]

        class Declared(Source):
            def get_epoch_length(self, mode):
                return lengths[mode]

        return Declared() if lengths else Source()

    def check(self, train=None, held_out=None, *, spec=None, lengths=None, **options):
        # Limits on time would make the outcome depend on the machine's load.
        source = self.source(train, held_out, spec=spec, lengths=lengths)
        return check(source, **{"batch_size": 20, "duration": 3600, "timeout": 3600, **options})

    def codes(self, train=None, held_out=None, **options):
        return sorted({finding.code for finding in self.check(train, held_out, **options).findings})

    def only(self, code, train=None, held_out=None, **options):
        findings = self.check(train, held_out, **options).findings
        assert [finding.code for finding in findings] == [code], findings
        return findings[0]

    def assert_sound(self, train=None, held_out=None, **options):
        audit = self.check(train, held_out, **options)
        assert audit.findings == ()
        return audit


@pytest.fixture
def kit(monkeypatch):
    """Also clears TensorFlow's global seed, which changes how random ops behave, before and after."""
    import tensorflow as tf
    from tensorflow.python.autograph.impl import api

    # AutoGraph would parse each lambda's whole file, which takes longer than the checks do.
    monkeypatch.setattr(api, "tf_convert", lambda function, *_, **__: function)
    tf.random.set_seed(None)
    yield Kit()
    tf.random.set_seed(None)
