import numpy as np
import pytest

from dsource import elements, nest


def _epoch(dataset):
    batches = [elements.to_numpy(batch) for batch in dataset]
    return nest.map_structure(lambda *parts: np.concatenate(parts), *batches)


@pytest.fixture
def epoch():
    """All of a data set's batches, joined."""
    return _epoch


@pytest.fixture
def keeps_contract():
    """Asserts what every ready-made source promises, for one with labels, an eval mode and distinct examples."""

    def fits(spec, value):
        assert value.dtype == spec.dtype
        assert all(want in (None, size) for want, size in zip(spec.shape, value.shape, strict=True))
        low, high = spec.value_range or (0, len(spec.class_names) - 1)
        assert ((low <= value) & (value <= high)).all()

    def check(source):
        specs, length = source.get_input_spec("train", 5), source.get_epoch_length("train")
        assert specs[1].class_names
        train = source.get_inputs("train", 5)
        first, second, stored = _epoch(train), _epoch(train), source.get_examples("train", range(length))
        assert len(first[1]) == len(set(source.get_example_ids("train"))) == length
        assert not np.array_equal(first[0], second[0])
        for batch in first, second:
            assert sorted(x.tobytes() + y.tobytes() for x, y in zip(*batch, strict=True)) == sorted(
                x.tobytes() + y.tobytes() for x, y in zip(*stored, strict=True)
            )
        held_out = _epoch(source.get_inputs("eval", 5))
        np.testing.assert_equal(held_out, source.get_examples("eval", range(source.get_epoch_length("eval"))))
        np.testing.assert_equal(source.get_examples("eval", [2, 0, 2])[0], held_out[0][[2, 0, 2]])
        nothing, dummy = source.get_examples("train", []), source.get_dummy_inputs("train", 5)
        assert (len(nothing[0]), len(dummy[0])) == (0, 5)
        for batch in first, held_out, nothing, dummy:
            nest.map_structure(fits, specs, batch)
        fits(source.get_input_spec("infer"), elements.peek(source.get_inputs("infer"))[0])

    return check
