import json
import math

import numpy as np
from click.testing import CliRunner

from dsource.cli.main import main
from dsource.profiling import profile

SCRIPT = """
import keras, numpy as np
from dsource.models import PrivateModel

model = PrivateModel(keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)]), clip_norm=1, target_epsilon=2)
model.compile("sgd", "mse")
model.fit(np.ones((400, 4)), np.ones((400, 1)), batch_size=20)
"""


def test_profiling_leaves_the_weights_and_the_guarantee(linear, data):
    model = linear(loss="mse", target_epsilon=9)
    profile([(data[0][:10], data[1][:10])] * 5, model, duration=0.3)
    np.testing.assert_array_equal(model.get_weights()[0], 0)
    assert (model.ledger, model.epsilon()) == ((), 0)
    model.target_epsilon = None
    model.train_on_batch(data[0][:10], data[1][:10])
    assert model.epsilon() == math.inf


def test_a_private_script_can_be_profiled(tmp_path):
    (tmp_path / "private.py").write_text(SCRIPT)
    result = CliRunner().invoke(main, ["profile", str(tmp_path / "private.py"), "--duration", "0.3", "--json", "-"])
    assert result.exit_code == 0, result.output
    assert json.loads(result.stdout)["step_ms"]["dummy"] > 0
