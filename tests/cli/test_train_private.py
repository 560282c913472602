"""All that a private run saves can be published: one more example changes no file, shape or name."""

import io
import json
import re
import shutil
import wave
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from dsource.cli.main import main
from dsource.models.privacy.column_encoder import ColumnEncoder
from dsource.models.privacy.randomness import Randomness
from dsource.models.saving import load_saved

SAMPLES = Path(__file__).parent / "samples"
SECRET = "zzsecret"
QUICK = "--noise-multiplier 1 --epochs 1 --steps-per-epoch 1 --batch-size 50"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def invoke(line):
    return CliRunner().invoke(main, line.split())


def train(line):
    result = invoke(f"train {line} --json -")
    assert result.exit_code == 0, result.stderr + repr(result.exception)
    return json.loads(result.stdout)


# Data in each format. With `odd`, it has one more example, which is unlike the others in every way that it can be.


def columns(odd=False, rows=120):
    rng = np.random.default_rng(0)
    pay = rng.normal(50_000, 9_000, rows).round()
    table = {"pay": pay.tolist(), "town": rng.choice(["Oslo", "Bergen"], rows).tolist()}
    table["label"] = np.where(pay > 50_000, "High", "Low").tolist()
    for column, cell in zip(table.values(), (None, SECRET, SECRET), strict=True):
        column += [cell] * odd
    return table


def as_csv(odd):
    lines = [";".join(map(str, row)).replace("None", "3,5") for row in zip(*columns(odd).values(), strict=True)]
    Path("d.csv").write_text("\n".join(["pay;town;label", *lines]))
    return "d.csv"


def as_parquet(odd):
    table = columns(odd)
    table["label"] = [float(pay or 1e9) + 0.5 for pay in table["pay"]]
    pyarrow.parquet.write_table(pa.table(table), "d.parquet")
    return "d.parquet"


def as_json_lines(odd):
    table = columns(odd)
    table["label"] = [{"High": 1, "Low": 0}.get(name, 77) for name in table["label"]]
    Path("d.jsonl").write_text("\n".join(map(json.dumps, pa.table(table).to_pylist())))
    return "d.jsonl"


def arrays(odd, shape):
    x, y = np.random.default_rng(0).integers(0, 2, (121, *shape)).astype("uint8"), np.arange(121) % 2
    x[-1], y[-1] = 255, 9
    return x[: 120 + odd], y[: 120 + odd]


def as_npz(odd):
    x, y = arrays(odd, (3,))
    np.savez("d.npz", x=x.astype("float32"), y=np.array(["cat", "dog", *[SECRET] * 8])[y])
    return "d.npz"


def as_hdf5(odd):
    with h5py.File("d.h5", "w") as file:
        x, file["y"] = arrays(odd, (8, 8))
        file["x"] = x.astype("float32")
    return "d.h5 --model mlp --widths 2"


def as_idx(odd):
    Path("d").mkdir()
    for name, array in zip(("images-idx3", "labels-idx1"), arrays(odd, (8, 8)), strict=True):
        header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">i4").tobytes()
        Path(f"d/train-{name}-ubyte").write_bytes(header + array.astype("uint8").tobytes())
    return "d"


def picture(odd):
    file = io.BytesIO()
    Image.new("RGB" if odd else "L", (40 if odd else 16, 16), 99).save(file, "PNG")
    return file.getvalue()


def as_records(odd):
    import tensorflow as tf

    with tf.io.TFRecordWriter("train.tfrecord") as writer:
        for name in [SECRET] * odd + ["cat", "dog"] * 60:
            example = tf.train.Example()
            example.features.feature["image"].bytes_list.value.append(picture(name == SECRET))
            example.features.feature["label"].bytes_list.value.append(name.encode())
            writer.write(example.SerializeToString())
    return "train.tfrecord --model mlp --widths 2"


def as_folders(odd, suffix, content):
    for number, name in enumerate(["cat", "dog"] * 60 + [SECRET] * odd):
        Path("d", name).mkdir(parents=True, exist_ok=True)
        Path("d", name, f"{number}.{suffix}").write_bytes(content(name == SECRET))
    return "d"


def sound(odd):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes(b"\1\2" * (8000 if odd else 400))
    return file.getvalue()


FORMATS = {
    **{make.__name__: make for make in (as_csv, as_parquet, as_json_lines, as_npz, as_hdf5, as_idx, as_records)},
    "pictures": lambda odd: as_folders(odd, "png", picture),
    "texts": lambda odd: as_folders(odd, "txt", lambda is_odd: f"a word {SECRET * is_odd}".encode()),
    "sounds": lambda odd: as_folders(odd, "wav", sound) + " --set sample_rate=8000 --set seconds=0.05",
}


def outline(name, content):
    """Return a file's names and shapes, with every number that may have noise, and every made-up name, blanked."""
    assert SECRET.encode() not in content
    if zipfile.is_zipfile(io.BytesIO(content)):
        archive = zipfile.ZipFile(io.BytesIO(content))
        return {part: outline(part, archive.read(part)) for part in archive.namelist() if part != "metadata.json"}
    if name.endswith(".h5"):
        shapes = {}
        h5py.File(io.BytesIO(content)).visititems(lambda key, item: shapes.update({key: getattr(item, "shape", 0)}))
        return {key: shape for key, shape in shapes.items() if "ledger" not in key}
    return re.sub(r"-?\d+\.\d+(e-?\d+)?|_\d+|\d{9,}", "", content.decode())


@pytest.mark.parametrize("name", FORMATS)
def test_neighbouring_files_give_the_same_files_shapes_and_names(name, tmp_path, monkeypatch):
    monkeypatch.setattr(Randomness, "_new_key", lambda self, purpose: bytes(32))
    runs = []
    for odd in (False, True):
        (tmp_path / str(odd)).mkdir()
        monkeypatch.chdir(tmp_path / str(odd))
        assert train(f"{FORMATS[name](odd)} {QUICK} --output run")["privacy"]["epsilon"] > 0
        runs.append({str(path): outline(path.name, path.read_bytes()) for path in Path("run").rglob("*.*")})
    assert runs[0] == runs[1]
    (epoch,) = json.loads(Path("run/epoch-0001/state.json").read_text())["history"]
    assert (list(epoch["metrics"]), epoch["seconds"], epoch["step_ms"]) == (["epsilon"], None, None)


CELLS = st.one_of(
    st.none(),
    st.text(max_size=25),
    st.floats().map(str),
    st.dates().map(str),
    st.sampled_from(["1,5", "1,234", "+3", "1e5", "$4", "NA", " 7 ", "0x1p3"]),
)


@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(CELLS, min_size=1, max_size=5), st.sampled_from(".,"))
def test_a_row_is_encoded_alike_in_any_table(cells, decimal):
    encoder = ColumnEncoder(("a",), decimal, {"a": (1.0, 2.0)})
    together = encoder({"a": cells}).toarray()
    assert np.isfinite(together).all()
    np.testing.assert_array_equal(together, np.vstack([encoder({"a": [cell]}).toarray() for cell in cells]))


def test_one_option_gives_a_model_that_takes_raw_rows_and_a_statement():
    table = columns(rows=1500)
    pyarrow.csv.write_csv(pa.table(table), "d.csv")
    Path("run").mkdir()
    assert invoke("train d.csv --epsilon 3 --epochs 3 --output run --json run/result.json").exit_code == 0
    report = json.loads(Path("run/result.json").read_text())
    assert (report["settings"]["model"], list(report["metrics"])) == ("linear", ["epsilon"])
    purposes = [part["purpose"] for part in report["privacy"]["spent"]]
    assert purposes == ["the classes", "the scales of numbers", "training"]
    assert all(word in Path("run/privacy.txt").read_text() for word in (*purposes, "one example", "1e-05", "public"))

    model = load_saved("run/model.keras")
    assert 2.99 < model.epsilon() == report["privacy"]["epsilon"] <= 3
    scores = model.predict(table)
    assert np.mean(np.array(model.class_names)[scores.argmax(1)] == table["label"]) > 0.9
    np.testing.assert_allclose(model([{"town": table["town"][0], "pay": str(table["pay"][0])}]), scores[:1], atol=1e-5)

    resumed = train("d.csv --output run --resume --epochs 4 --epsilon 4")["privacy"]
    assert [part["steps"] for part in resumed["spent"]] == [1, 3, 32]
    assert load_saved("run/model.keras").encoding == model.encoding
    scored = json.loads(invoke("score d.csv --model run -n 1 --json -").stdout)
    assert scored["top"][0]["label"] in ("High", "Low")


def test_a_quantity_is_predicted_in_its_own_unit():
    pay = np.array(columns(rows=1500)["pay"])
    pyarrow.csv.write_csv(pa.table({"pay": pay, "label": pay / 7}), "d.csv")
    train("d.csv --noise-multiplier 1 --epochs 1 --steps-per-epoch 60 --output run")
    assert np.abs(load_saved("run/model.keras").predict({"pay": pay})[:, 0] - pay / 7).mean() < 400


def test_a_repeated_person_stops_the_run_until_the_unit_is_chosen():
    pyarrow.csv.write_csv(pa.table({"Patient": [f"p{row % 60}" for row in range(120)], **columns()}), "d.csv")
    stopped = invoke(f"train d.csv {QUICK} --output run")
    assert stopped.exit_code == 2 and "--privacy-unit 'Patient'" in stopped.stderr and not Path("run").exists()
    assert "or one of the columns: Patient" in invoke(f"train d.csv {QUICK} --privacy-unit person").stderr
    assert train(f"d.csv {QUICK} --privacy-unit row")["privacy"]["unit"] == "example"
    assert train(f"d.csv {QUICK} --privacy-unit Patient --output run")["privacy"]["unit"] == "Patient"
    model = load_saved("run/model.keras")
    assert (model.privacy_unit, model.ledger[-1].sampling_rate) == ("Patient", 50 / 60)
    assert model.encoding.features.columns == ("pay", "town")
    assert "unit of privacy was 'Patient'" in invoke("train d.csv -o run --resume --epochs 2 --privacy-unit row").stderr


def test_a_stored_run_with_exact_scales_resumes_without_a_guarantee():
    shutil.copytree(SAMPLES / "run-private-scales", "run")
    shutil.copy(SAMPLES / "people.csv", ".")
    assert load_saved("run/model.keras").epsilon() == pytest.approx(1.366, abs=1e-3)
    report = train("people.csv --output run --resume --epochs 2")
    assert "without noise" in report["privacy"]["no_guarantee"]
    assert [part["steps"] for part in report["privacy"]["spent"]] == [8]
    assert json.loads(Path("run/run.json").read_text())["data"]["scales"]["age"][0] == [39.5]
