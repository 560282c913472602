import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from click.testing import CliRunner
from PIL import Image

from dsource import DataSource, DsourceError, MissingModeError, Spec, elements
from dsource.cli.main import main
from dsource.cli.options import target_words
from dsource.inputs import open_inputs
from dsource.models.privacy.sampling import examples_of_source
from dsource.profiling.measure.profiler import Settings, run_profile
from dsource.profiling.measure.waste import Training
from dsource.sources import ArraySource, from_path
from dsource.sources.summary import ReadingWarning
from dsource.store.forecast import forecast_of
from dsource.store.preparing import prepare
from dsource.usercode import Line

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 9, 8, 3), np.uint8)
NUMBERS = np.arange(40.0).reshape(10, 4)


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def photos():
    for number, pixels in enumerate(PIXELS):
        path = Path("photos", "train" if number < 8 else "test", ["cat", "dog"][number % 2], f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    return from_path("photos", image_size=6)


def everything(source, mode="train"):
    return source.get_examples(mode, range(source.get_epoch_length(mode)))


def assert_same(store, source, modes=("train", "eval", "infer")):
    for mode in modes:
        np.testing.assert_equal(everything(store, mode), everything(source, mode))
        assert store.get_input_spec(mode) == source.get_input_spec(mode)
        assert list(store.get_example_ids(mode)) == list(source.get_example_ids(mode))


def test_a_store_gives_what_its_source_does_and_numpy_reads_it_alone(photos):
    store = from_path(photos.prepare("store"))
    assert_same(store, photos)
    np.testing.assert_equal(elements.peek(store.get_inputs("eval", 4))[0], everything(photos, "eval"))
    leaf = json.loads(Path("store/dsource.json").read_text())["splits"]["train"]["leaves"][0]
    stored = np.load(f"store/train/{leaf['file']}", mmap_mode="r")
    assert stored.dtype == np.uint8
    np.testing.assert_equal(stored, everything(photos.reopened(rescale=False))[0])
    np.testing.assert_equal(stored, everything(from_path("store", rescale=False))[0])
    assert sorted(path.name for path in Path().iterdir()) == ["photos", "store"]


def test_a_batch_that_is_kept_is_never_written_over(photos, monkeypatch):
    monkeypatch.setattr("dsource.store.format._LEAST_REUSED_BYTES", 1)
    store, expected = from_path(photos.prepare("store"), shuffle=False), everything(photos)[0]
    views = [store.get_examples("train", [row])[0][0, 1:] for row in range(8)]
    tensors = [x for x, _ in store.get_inputs("train", 1).repeat(3)]
    np.testing.assert_equal(np.stack(views), expected[:, 1:])
    np.testing.assert_equal(np.concatenate(tensors), np.concatenate([expected] * 3))


def test_the_first_version_still_opens():
    store = from_path(Path(__file__).parent / "samples/store-1")
    features, labels = everything(store)
    np.testing.assert_array_equal(features["image"][:, 0, 0, 0], np.float32([0, 51, 102]) * np.float32(1 / 255))
    assert features["ids"].tolist() == [[7, 0, 0], [7, 7, 0], [7, 7, 7]]
    assert (features["note"].tolist(), labels.tolist()) == ([b"a", "é".encode(), b""], [0, 1, 0])
    assert store.get_input_spec("train")[1].class_names == ("cat", "dog")
    assert list(store.get_example_ids("train")) == ["first", "second", "third"]


def test_a_table_is_encoded_from_its_store_as_from_its_file():
    Path("train.csv").write_text(
        "v,town,note,label\n1,a,so it goes on and on,0.5\n3,b,not at all so or so,2.5\n,a,,1.5\n"
    )
    Path("test.csv").write_text("v,town,note\n4,new,so\n")
    table = from_path(".")
    store = from_path(table.prepare("store"))
    assert_same(store, table, ["train", "infer"])
    assert_same(store.encoded(), table.encoded(), ["train", "infer"])


def test_a_generator_gains_indices_and_keeps_its_examples_sizes():
    def examples():
        for number in np.random.permutation(5):
            yield {"ids": np.full(number + 1, 7), "note": "é" * number, "image": PIXELS[0, : number + 4] / 255}, number

    store = from_path(prepare(examples, "store"), shuffle=False)
    order = np.argsort(everything(store)[1])
    features, _ = store.get_examples("train", order[[0, 2]])
    assert (features["ids"].tolist(), features["note"].tolist()) == ([[7, 0, 0], [7, 7, 7]], [b"", "éé".encode()])
    np.testing.assert_equal(features["image"][1], PIXELS[0, :6] / 255)
    assert all(len(x["ids"]) == y + 1 for x, y in store.get_inputs("train"))


@pytest.mark.parametrize(
    ("examples", "length"),
    [([np.arange(n) for n in (3, 5, 4)], 3), ([(np.ones((16, 16, 3)), np.ones((16, 16)))] * 2, 2), ([NUMBERS] * 2, 20)],
)
def test_a_generator_may_yield_batches_or_single_examples(examples, length):
    assert from_path(prepare(lambda: iter(examples), "store")).get_epoch_length("train") == length


def test_only_decoded_pictures_are_rounded_to_bytes(photos):
    files = tf.data.Dataset.list_files("photos/train/*/*.png", shuffle=False)
    decoded = files.map(lambda file: tf.image.resize(tf.io.decode_png(tf.io.read_file(file), 3), (5, 5)) / 255).batch(3)
    expected = np.concatenate(list(decoded))
    np.testing.assert_allclose(everything(from_path(prepare(decoded, "store"))), expected, atol=0.501 / 255)
    assert np.load("store/train/features-uint8.npy").shape == (8, 5, 5, 3)
    # These start out as bytes, and a later one is none.
    floats = np.concatenate([PIXELS[:2].astype("float32"), np.full((1, 9, 8, 3), 0.123, "float32")])
    store = from_path(prepare(tf.data.Dataset.from_tensor_slices(floats).batch(1), "store"))
    np.testing.assert_array_equal(everything(store), floats)


def noisy(row):
    return row + np.random.normal(size=4)


def by_helper():
    for row in NUMBERS:
        yield noisy(row)[None]


def seldom():
    for number in range(300):
        yield np.full((1, 4), number + 0.5 * (np.random.rand() < 0.1))


def forever():
    while True:
        yield NUMBERS


def numbers():
    return tf.data.Dataset.from_tensor_slices(NUMBERS)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (
            lambda: numbers().map(lambda row: row + tf.random.normal([4], dtype=row.dtype)).batch(2),
            r"tf\.random\.normal",
        ),
        (lambda: numbers().map(lambda row: tf.numpy_function(noisy, [row], row.dtype)).batch(2), r"np\.random\.normal"),
        (lambda: numbers().shuffle(10).take(8).batch(2), "take keeps other examples"),
        (by_helper, r"np\.random\.normal"),
        (seldom, r"np\.random\.rand"),
        (lambda: numbers().repeat().batch(2), r"(?s)without end.*\.repeat"),
        (forever, "(?s)without end.*while True"),
        (lambda: itertools.cycle([NUMBERS]), "without end"),
    ],
    ids=range(8),
)
def test_random_and_endless_data_is_refused_with_its_line(data, message):
    with pytest.raises(DsourceError, match=message):
        prepare(data, "store")
    assert not list(Path().iterdir())


def test_a_stale_store_is_never_read_in_silence(photos):
    photos.prepare("photos/store")
    assert from_path("photos").layout.splits == {"train": 8, "test": 4}
    Image.fromarray(PIXELS[0]).save("photos/train/cat/new.png")
    with pytest.raises(DsourceError, match=r"stale.*had 12 \.png files, and has 13"):
        from_path("photos/store")
    Image.fromarray(PIXELS[1, :5]).save("photos/train/cat/0.png")
    with pytest.warns(ReadingWarning, match=r"stale.*0\.png has changed"):
        from_path("photos/store", allow_stale=True)
    shutil.move("photos/store", "store")
    shutil.rmtree("photos")
    with pytest.warns(ReadingWarning, match="are not here"):
        assert from_path("store").get_epoch_length("train") == 8


class Rows(DataSource):
    example_spec = Spec((4,), "float64", value_range=(0, 99))

    def __init__(self, fails_at=None, offset=0):
        self.fails_at, self.offset, self.read = fails_at, offset, []

    def get_inputs(self, mode, batch_size=None):
        rows = self.get_examples(mode, range(self.get_epoch_length(mode)))
        return [rows] if batch_size else list(rows)

    def get_epoch_length(self, mode):
        if mode != "train":
            raise MissingModeError(mode)
        return 40

    def get_examples(self, mode, indices):
        if len(indices) == 1:
            self.read += indices
            if indices[0] == self.fails_at:
                raise RuntimeError("the power failed")
        return np.repeat(indices, 4).reshape(-1, 4) + float(self.offset)


@pytest.mark.parametrize("offset", [0, 1])
def test_an_interrupted_run_leaves_the_old_store_and_is_taken_up_for_the_same_data(offset):
    ArraySource(NUMBERS).prepare("store")
    with pytest.raises(RuntimeError):
        Rows(fails_at=30).prepare("store")
    np.testing.assert_equal(everything(from_path("store")), NUMBERS)
    with Path(".store.draft/store/train/features.npy").open("ab") as file:
        file.write(b"half of an example")
    source = Rows(offset=offset)
    assert everything(from_path(source.prepare("store")))[:, 0].tolist() == list(range(offset, 40 + offset))
    assert (1 in source.read) == bool(offset)


def test_two_writers_a_full_disk_and_other_files_lose_nothing(monkeypatch):
    def second_writer():
        yield NUMBERS
        if Path(".store.draft").exists():
            with pytest.raises(DsourceError, match="is preparing"):
                prepare(NUMBERS, "store")

    prepare(second_writer, "store")
    Path("store/notes.txt").write_text("mine")
    for output in "store", ".":
        with pytest.raises(DsourceError, match="no part of a store"):
            prepare(NUMBERS, output)
    monkeypatch.setattr("shutil.disk_usage", lambda _: shutil._ntuple_diskusage(9, 4, 5))
    with pytest.raises(DsourceError, match=r"needs about .* has 5 B free"):
        prepare(NUMBERS, "other")
    assert [path.name for path in Path().iterdir()] == ["store"]
    with Path("store/train/features.npy").open("r+b") as file:
        file.truncate(300)
    with pytest.raises(DsourceError, match="cut off"):
        from_path("store")


def test_private_training_needs_examples_that_are_known_to_be_one_record_each(photos):
    assert examples_of_source(from_path(photos.prepare("store")), None).length == 8
    Path("d.csv").write_text("v,label\n1,a\n,b\n3,a\n")
    for data in numbers().batch(2), Rows(), from_path("d.csv", encode=True):
        with pytest.raises(DsourceError, match="several records"):
            examples_of_source(from_path(prepare(data, "store")), None)


def test_the_forecast_is_only_for_data_that_no_cache_could_hold(photos, monkeypatch):
    with open_inputs(photos, "train", 4) as inputs:
        assert forecast_of(inputs, seconds_per_batch=60) is None
        monkeypatch.setattr("dsource.machine.memory_limit", lambda: (1000, "machine"))
        forecast = forecast_of(inputs, seconds_per_batch=60)
    assert forecast.size == 8 * (6 * 6 * 3 + 8)
    advice = forecast.advice(target_words("my train.py", {"image_size": 6}, ["--lr", "1"]))
    assert "`dsource prepare --output store 'my train.py' --set image_size=6 -- --lr 1`" in advice
    assert "--output store -m package.train`" in forecast.advice(target_words("-m package.train", {}, ()))


def test_profile_advises_a_store_in_place_of_a_cache_that_would_not_fit(photos, monkeypatch):
    def profile(**settings):
        with open_inputs(photos, "train", 4) as inputs:
            return run_profile(inputs, None, Settings(duration=0.1, target=("photos",), **settings)).choke.advice

    monkeypatch.setattr("dsource.store.forecast._LEAST_GAIN", 0)
    assert ".cache()" in profile()[-1]
    monkeypatch.setattr("dsource.machine.memory_limit", lambda: (1000, "machine"))
    first, *others = profile()
    assert "`dsource prepare --output store photos`" in first
    assert ".cache()" not in " ".join(others)
    assert "prepare" not in " ".join(profile(training=Training(epochs=1, line=Line("train.py", 9))))


def test_the_command_notes_a_scripts_files_and_code():
    np.save("x.npy", NUMBERS)
    Path("rows.py").write_text("import numpy as np\nx = np.load('x.npy')\ndef rows():\n    yield x\n")
    result = CliRunner().invoke(main, ["prepare", "rows.py:rows", "--output", "store"])
    assert "Wrote 10 train" in result.stdout, result.output
    Path("rows.py").write_text("")
    with pytest.warns(ReadingWarning, match=r"rows\.py has changed"):
        np.testing.assert_equal(everything(from_path("store")), NUMBERS)
    np.save("x.npy", NUMBERS[:5])
    with pytest.raises(DsourceError, match=r"x\.npy has changed"):
        from_path("store")


def test_preparing_and_showing_pictures_import_no_framework(photos):
    code = """
import sys
from dsource.cli.main import main
for line in "prepare photos --output store", "show store -n 2 -o grid.png", "show photos -n 2 -o grid.png":
    main(line.split(), standalone_mode=False)
assert not {"tensorflow", "keras"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
