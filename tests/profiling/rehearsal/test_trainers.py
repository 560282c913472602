"""Real frameworks and trainers, whose time is planted on the made-up clock."""

import importlib.util

import pytest

from dsource import elements
from dsource.inputs import open_inputs
from dsource.profiling.rehearsal.run_waste import wastes_beside_input


def needs(*libraries):
    is_missing = not all(map(importlib.util.find_spec, libraries))
    return pytest.mark.skipif(is_missing, reason=f"needs {', '.join(libraries)}")


TORCH = """
import tempfile, torch
class Rows(torch.utils.data.Dataset):
    def __init__(self, count, seconds=0.0):
        self.count, self.seconds = count, seconds
    def __len__(self):
        return self.count
    def __getitem__(self, index):
        spend(self.seconds)
        return {"x": torch.ones(2), "labels": torch.zeros(1)}
class Network(torch.nn.Linear):
    def forward(self, x, labels=None):
        spend(0.04)
        return {"loss": super().forward(x).sum()}
model = Network(2, 1)
train, valid = (torch.utils.data.DataLoader(rows, batch_size=2) for rows in (Rows(2000, 0.01), Rows(600)))
"""


def loader_lengths(found):
    source = found.outcome.data_of(found.outcome.costliest).source
    lengths = []
    for mode in ("train", "eval"):
        with open_inputs(source, mode) as inputs:
            assert elements.is_a(inputs.loader.original.original, "torch", "DataLoader")
            lengths.append(inputs.batches.num_batches)
    return lengths


OWN = """
optimizer = torch.optim.SGD(model.parameters(), 0.0)
PREPARE
for epoch in range(10):
    for batch in train:
        model(**batch)["loss"].backward()
        optimizer.step()
    with torch.no_grad():
        error = sum(model(**batch)["loss"] for batch in valid)
"""
ACCELERATE = """
import accelerate
model, optimizer, train, valid = accelerate.Accelerator(cpu=True).prepare(model, optimizer, train, valid)
"""


@pytest.mark.parametrize(
    "prepare", [pytest.param("", marks=needs("torch")), pytest.param(ACCELERATE, marks=needs("accelerate"))]
)
def test_an_own_loop_in_pytorch(rehearse, prepare):
    found = rehearse(TORCH + OWN.replace("PREPARE", prepare))
    assert found.parts == pytest.approx({"input": 200, "step": 400, "validation": 120}, rel=0.01)
    assert loader_lengths(found) == [1000, 300]


BARE_WEIGHTS = """
import torch
weights = {"first": [torch.ones(2, requires_grad=True)]}
def make_batch():
    spend(0.01)
    return torch.ones(2)
def loss_at(values, x):
    spend(0.04)
    return (x * values["first"][0]).sum()
def loss_by_global(x):
    spend(0.04)
    return (x * weights["first"][0]).sum()
class Plain:
    def __init__(self):
        self.kept = weights["first"]
    def batch(self):
        return make_batch()
    def __call__(self, x):
        return self.loss(x)
    def loss(self, x):
        spend(0.04)
        return sum(x * weight for weight in self.kept).sum()
class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
    def encode(self, x):
        spend(0.04)
        return x @ self.layer.weight.T
plain, layers = Plain(), Layers()
optimizer = torch.optim.SGD(weights["first"], 0.0)
for number in range(1000):
    LOSS.backward()
    optimizer.step()
"""


@needs("torch")
@pytest.mark.parametrize(
    "loss",
    [
        "loss_at(weights, make_batch())",
        "loss_by_global(make_batch())",
        "plain.loss(plain.batch())",
        "plain(plain.batch())",
        "layers.encode(make_batch()).sum()",
    ],
)
def test_a_function_of_bare_weights_is_the_step(rehearse, loss):
    assert rehearse(BARE_WEIGHTS.replace("LOSS", loss)).parts == pytest.approx({"input": 10, "step": 40}, rel=0.01)


def test_a_function_of_bare_variables_under_a_tape_is_the_step(rehearse):
    found = rehearse("""
        import tensorflow as tf
        weights = [tf.Variable(1.0)]
        def make_batch():
            spend(0.01)
            return tf.ones(2)
        def network(x):
            spend(0.04)
            return x * weights[0]
        for number in range(1000):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(network(make_batch()))
            weights[0].assign_sub(0 * tape.gradient(loss, weights[0]))
    """)
    assert found.parts == pytest.approx({"input": 10, "step": 40}, rel=0.01)


@needs("torch")
def test_descent_by_hand_in_a_library_that_dsource_does_not_know(rehearse, tmp_path, monkeypatch):
    library = tmp_path / "site-packages" / "unheard_of.py"
    library.parent.mkdir()
    library.write_text(
        "def run(model, loader):\n    for epoch in range(10**6):\n        for batch in loader:\n"
        "            model(**batch)['loss'].backward()\n"
    )
    monkeypatch.syspath_prepend(library.parent)
    found = rehearse(TORCH + "import unheard_of\nunheard_of.run(model, train)")
    assert found.total is None and "Two were rehearsed, and their number is unknown" in found.notes
    assert found.parts == pytest.approx({"input": 40, "step": 80}, rel=0.01)


@needs("lightning")
@pytest.mark.parametrize(
    ("options", "validations", "steps"),
    [("max_epochs=10", 10, 10_000), ("max_steps=2500, val_check_interval=250", 10, 2500)],
)
def test_lightning(rehearse, options, validations, steps):
    found = rehearse(
        TORCH
        + f"""
import lightning
class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = model
    def training_step(self, batch):
        return self.model(**batch)["loss"]
    validation_step = training_step
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)
class Logging(lightning.Callback):
    def on_train_batch_end(self, *_):
        spend(0.01)  # here
quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, num_sanity_val_steps=0)
lightning.Trainer({options}, callbacks=[Logging()], **quiet).fit(Task(), train, valid)
"""
    )
    expected = {"input": steps * 0.02, "step": steps * 0.04, "callback": steps * 0.01, "validation": validations * 12}
    assert found.parts == pytest.approx(expected, rel=0.1 if "max_steps" in options else 0.01)
    assert [(row.name, row.line) for row in found.rows if row.part == "callback"] == [
        ("Logging", found.line_of("# here"))
    ]
    assert loader_lengths(found) == [1000, 300]


@needs("transformers", "accelerate")
def test_hugging_faces_trainer(rehearse):
    found = rehearse(
        TORCH
        + """
import transformers
class Saving(transformers.Trainer):
    def save_model(self, *args, **kwargs):
        spend(5)
settings = transformers.TrainingArguments(
    tempfile.mkdtemp(), per_device_train_batch_size=2, per_device_eval_batch_size=2, gradient_accumulation_steps=2,
    eval_strategy="steps", eval_steps=250,  # evaluate
    save_steps=500,  # save
    num_train_epochs=4, report_to=[], use_cpu=True, disable_tqdm=True,
)
Saving(model, settings, train_dataset=train.dataset, eval_dataset=valid.dataset).train()
"""
    )
    assert found.parts == pytest.approx({"input": 80, "step": 160, "validation": 96, "callback": 20}, rel=0.04)
    lines = {row.part: row.line for row in found.rows}
    assert (lines["validation"], lines["callback"]) == (found.line_of("# evaluate"), found.line_of("# save"))
    assert loader_lengths(found) == [1000, 300]


KERAS = """
import keras
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
class Slow(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        spend(0.05)
    def on_test_batch_end(self, batch, logs=None):
        spend(0.02)
x = np.ones((4000, 2), "float32")
"""


def test_keras_with_rare_validation_and_checkpoints_and_a_second_fit(rehearse, tmp_path):
    found = rehearse(
        KERAS
        + f"""
class Saving(keras.callbacks.ModelCheckpoint):
    def _should_save_model(self, *args):
        spend(3)
saver = Saving({str(tmp_path / "m.keras")!r}, save_freq=250)
model.fit(x[:80], x[:80, 0], batch_size=8, callbacks=[Slow()], verbose=0)  # first
model.fit(  # second
    x, x[:, 0], batch_size=8, epochs=20, validation_data=(x, x[:, 0]), validation_freq=5, callbacks=[Slow()], verbose=0
)
"""
    )
    forecast, (first, second) = found.outcome.forecast, found.outcome.fits
    assert [fit.line.number for fit in (first, second)] == [found.line_of("# first"), found.line_of("# second")]
    assert [forecast.steps[first], forecast.steps[second]] == [10, 10_000]
    assert found.total == pytest.approx(0.5 + 500 + 4 * 10, rel=0.001)


def test_predictions_that_were_cut_keep_their_length(rehearse):
    found = rehearse(
        KERAS
        + """
class Predicting(Slow):
    def on_predict_batch_end(self, batch, logs=None):
        spend(0.02)
    def on_epoch_end(self, epoch, logs=None):
        lengths.append(len(model.predict(x[:3999], batch_size=8, callbacks=[self], verbose=0)))
lengths = []
model.fit(x, x[:, 0], batch_size=8, epochs=3, callbacks=[Predicting()], verbose=0)
"""
    )
    assert set(found.variables["lengths"]) == {3999} and found.total == pytest.approx(3 * (25 + 10))


def test_fit_on_one_batch_is_a_step_of_the_loop_around_it(rehearse):
    found = rehearse(KERAS + "for n in range(500):\n    model.fit(x[:8], x[:8, 0], verbose=0)\n    spend(0.5)")
    [fit] = found.outcome.fits
    assert not fit.is_keras and found.outcome.forecast.steps[fit] == 500


COMPILED = {
    "tensorflow": """
import tensorflow as tf
weight = tf.Variable(1.0)
@tf.function
def descend(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(weight * x)
    weight.assign_sub(0.01 * tape.gradient(loss, weight))
""",
    "jax": """
import jax
@jax.jit
def descend(x):
    return 1 - 0.1 * jax.grad(lambda w: (w * x).sum())(1.0)
""",
}


@pytest.mark.parametrize("library", [pytest.param(name, marks=needs(name)) for name in COMPILED])
def test_a_step_that_was_compiled_before_its_loop(rehearse, library):
    script = "descend(np.ones((8, 2), 'float32'))\n"
    script += "for epoch in range(9):\n    for x, y in batches(500, 0.02):\n        descend(x)"
    assert rehearse(COMPILED[library] + script).parts == pytest.approx({"input": 90})


@pytest.mark.parametrize("library", [pytest.param(name, marks=needs(name)) for name in COMPILED])
def test_the_same_step_without_its_compiler_is_a_slow_mode(rehearse, library):
    eager = COMPILED[library].replace("@tf.function\n", "").replace("@jax.jit\n", "")
    eager = eager.replace("(weight * x)", "(weight * x + wait(weight))").replace("(w * x)", "(w * x + wait(w))")
    # A compiler would call it only once.
    wait = "import time\ndef wait(weight):\n    return spend(0.5) or time.sleep(0.2) or 0\n"
    found = rehearse(wait + eager + "for x, y in batches(5000):\n    descend(x)", seconds=0.5)
    [waste] = wastes_beside_input(found.outcome, found.total, ())
    assert (waste.kind, "grad" in waste.source) == ("slow-mode", True)
    assert {"tensorflow": "@tf.function", "jax": "@jax.jit"}[library] in waste.fix
