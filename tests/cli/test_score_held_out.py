"""`dsource score` with no model."""

import csv
import json
import shutil
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from click.testing import CliRunner
from PIL import Image

from dsource.cli.main import main
from dsource.models import prepare
from dsource.models.scoring import held_out

WRONG = [3, 31, 59]


@pytest.fixture(autouse=True)
def user(tmp_path, monkeypatch):
    module = types.ModuleType("user")
    monkeypatch.setitem(sys.modules, "user", module)
    monkeypatch.chdir(tmp_path)
    return module


def score(arguments):
    """Return the JSON, the CSV file's rows and what was said."""
    result = CliRunner().invoke(main, f"score {arguments} -n 1 --json result.json".split())
    assert result.exit_code == 0, result.output
    with Path("dsource-scores.csv").open(newline="") as file:
        return json.loads(Path("result.json").read_text()), list(csv.DictReader(file)), result.output


def first(rows, count=3):
    return sorted(int(row["index"]) for row in rows[:count])


def misfiled(truth):
    labels = truth.copy()
    labels[WRONG] = (labels[WRONG] + 1) % 3
    return labels


def points(truth):
    return (3 * np.eye(3)[truth] + np.random.default_rng(0).normal(0, 0.3, (len(truth), 3))).astype("float32")


def stripes(kind, side, rng):
    """Return stripes across, down or aslant, whose place and colour say nothing about the kind."""
    down, across = np.mgrid[:side, :side] / side
    wave = np.sin(25 * (down, across, down + across)[kind] + rng.uniform(0, 7))
    return (128 + wave[..., None] * rng.uniform(40, 100, 3) + rng.normal(0, 5, (side, side, 3))).astype("uint8")


def test_misfiled_photos_and_their_copies_come_first_with_their_true_class():
    rng, names, truth = np.random.default_rng(0), ["=across", "down", "slanted"], np.arange(60) % 3
    for index, label in enumerate(misfiled(truth)):
        Path("photos", names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(stripes(truth[index], rng.integers(40, 90), rng)).save(f"photos/{names[label]}/{index}.jpg")
    for copy in range(5):
        shutil.copy("photos/down/3.jpg", f"photos/down/3.{copy}.jpg")
    result, rows, _ = score("photos")
    assert ",".join(rows[0]) == "rank,index,name,label,predicted,loss,self_influence,suggested"
    found = {(Path(row["name"]).name.split(".")[0], row["suggested"]) for row in rows[:8]}
    assert found == {("3", "'=across"), ("31", "down"), ("59", "slanted")}
    assert {row["suggested"] for row in rows[8:]} == {""}
    assert (result["suggestions"], result["learned_enough"], result["trained_epochs"]) == (8, True, 0)
    assert result["accuracy"] == pytest.approx(57 / 65, abs=0.02)


def test_a_rare_class_and_a_loud_column_hide_nothing():
    truth = np.repeat([0, 1, 2], [250, 40, 10])
    x = np.c_[points(truth), np.random.default_rng(1).normal(0, 1e6, 300)]
    x[7, 0] = np.nan
    np.savez("data.npz", x_train=x, y_train=misfiled(truth))
    result, rows, _ = score("data.npz")
    assert (rows[0]["index"], rows[0]["loss"], rows[0]["suggested"], result["not_finite"]) == ("7", "nan", "", 1)
    assert first(rows[1:]) == WRONG


@pytest.mark.parametrize("shares", [(0.5, 0.5), (0.95, 0.05), (1.0, 0.0)])
def test_labels_that_nothing_predicts_get_a_warning_and_no_suggestion(user, shares):
    rng = np.random.default_rng(0)
    user.data = rng.normal(size=(200, 300)), rng.choice(2, 200, p=shares)  # Wide enough to memorize.
    result, rows, said = score("user:data")
    assert result["learned_enough"] is False
    assert "learned too little" in said
    assert not any(row["suggested"] for row in rows)


def test_eval_data_is_judged_by_the_training_labels_alone():
    truth = np.arange(60) % 3
    labels = np.where(truth == 2, 0, truth)
    np.savez("data.npz", x_train=points(truth), y_train=truth, x_test=points(truth)[:30], y_test=labels[:30])
    _, rows, _ = score("data.npz --mode eval")
    assert (len(rows), first(rows, 10)) == (30, list(range(2, 30, 3)))
    assert {row["predicted"] for row in rows[:10]} == {"2"}


def test_a_stream_that_can_be_read_once_is_scored_and_its_pictures_shrink_as_they_come(user, monkeypatch):
    monkeypatch.setattr(held_out, "_SIDES", ((30, 32), (100, 16)))
    rng, truth = np.random.default_rng(0), np.arange(60) % 3
    x = np.stack([stripes(kind, 40, rng).transpose(2, 0, 1) for kind in truth])
    y = np.eye(3, dtype="float32")[misfiled(truth)]
    user.stream = ((x[start : start + 20], y[start : start + 20]) for start in (0, 20, 40))
    result, rows, _ = score("user:stream")
    assert (len(rows), first(rows)) == (60, WRONG)
    assert "16×16" in result["held_out_model"]


def test_a_stall_names_the_users_line(user, release):
    def batches():
        for number in range(200):
            if number == 150:
                release.wait()
            yield np.zeros((1000, 1)), np.arange(1000) % 2

    user.batches = batches
    result = CliRunner().invoke(main, ["score", "user:batches", "--timeout", "0.5s"])
    assert (result.exit_code, list(Path().iterdir())) == (2, [])
    assert "release.wait()" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "checkpoints", "reason"),
    [
        ("user:data --epochs 2", 2, "Training mlp"),
        ("user:data --by self-influence", 5, "Training mlp"),
        ("user:numbers", 5, "not one class"),
        ("user:data", 5, "more than 20 examples"),
    ],
)
def test_a_network_scores_what_is_asked_of_one_or_does_not_suit(user, monkeypatch, arguments, checkpoints, reason):
    if arguments == "user:data":
        monkeypatch.setattr(held_out, "MAX_EXAMPLES", 20)
    truth = np.arange(30) % 3
    user.data = tf.data.Dataset.from_tensor_slices((points(truth), truth)).batch(10)
    user.numbers = points(truth), truth + 0.5
    result, rows, said = score(arguments)
    assert reason in said
    assert (result["checkpoints"], result["held_out_model"], list(rows[0])[-1]) == (checkpoints, None, "self_influence")


@pytest.mark.parametrize("shape", [(1, 3), (2, 8, 8), (6, 64)])
def test_a_few_blank_examples_are_scored_with_a_warning(user, shape):
    user.data = np.zeros(shape, "uint8"), np.arange(shape[0]) % 2
    result, rows, _ = score("user:data")
    assert (len(rows), result["not_finite"], result["learned_enough"]) == (shape[0], 0, False)


def test_a_keras_model_gives_the_features(user):
    import keras

    truth, rng = np.arange(60) % 3, np.random.default_rng(0)
    hidden = np.c_[points(truth), rng.normal(size=(60, 200))]  # The model knows which columns matter.
    user.data = hidden.astype("float32"), misfiled(truth)
    model = keras.Sequential([keras.Input((203,)), keras.layers.Dense(3, use_bias=False)])
    model.set_weights([np.eye(203, 3)])
    model.save("picker.keras")
    result, rows, _ = score("user:data --features picker.keras")
    assert (first(rows), result["held_out_model"]) == (WRONG, "a kernel classifier on the features of picker.keras")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--features resnet", "Give dinov2-small, a folder"),
        ("--features . ", "must hold the config.json"),
        ("--features dinov2-small --epochs 2", "Leave out --model"),
        ("--features user:narrow", "cannot take the data's features"),
    ],
)
def test_features_that_cannot_be_used_are_refused(user, arguments, message):
    import keras

    pytest.importorskip("safetensors")
    user.data = points(np.arange(30) % 3), np.arange(30) % 3
    user.narrow = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3)])
    result = CliRunner().invoke(main, ["score", "user:data", *arguments.split()])
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr


def small_pictures(count=12):
    for number in range(count):
        path = Path("pictures", str(number % 2), f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(number).integers(0, 256, (12, 10, 3), "uint8")).save(path)


def test_data_files_are_scored_without_any_framework():
    small_pictures()
    Path("table.csv").write_text("x,label\n" + "".join(f"{n / 7},{'ab'[n > 20]}\n" for n in range(40)))
    code = (
        "import sys; from dsource.cli.main import main\n"
        "for target in ('table.csv', 'pictures'):\n"
        "    main(['score', target, '--seed', '1', '-n', '1'], standalone_mode=False)\n"
        "print('imported:', *{'keras', 'tensorflow', 'jax', 'torch'} & set(sys.modules))"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "among 40 examples" in printed
    assert "among 12 examples" in printed
    assert printed.splitlines()[-1] == "imported:"


def test_a_network_that_is_made_for_small_pictures_takes_them_at_their_own_size(monkeypatch):
    small_pictures()
    made = mock.Mock(wraps=prepare.reference_network)
    monkeypatch.setattr(prepare, "reference_network", made)
    score("pictures --epochs 1")
    assert made.call_args.args[1].feature_specs.shape == (12, 10, 3)


@pytest.mark.parametrize(("options", "is_told"), [("", True), ("--set image_size=16", False)])
def test_prepare_names_the_option_that_spares_small_pictures_the_stretching(options, is_told):
    small_pictures()
    result = CliRunner().invoke(main, f"prepare pictures --output store {options}".split())
    assert result.exit_code == 0, result.output
    assert ("--set image_size=12,10" in result.output) == is_told
