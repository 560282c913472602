import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from dsource import DataSource
from dsource.errors import DsourceError
from dsource.pipeline.tfdata.stage import read_pipeline
from dsource.profiling import Audit, assert_sound, check
from dsource.profiling.audit.epoch import Epoch
from dsource.profiling.audit.structural import structural_findings
from dsource.profiling.render.audit import audit_text

WITHOUT_TENSORFLOW = """
import sys
sys.modules["tensorflow"] = None
import numpy as np
from dsource.inputs import open_inputs
from dsource.profiling import check
from dsource.profiling.audit.structural import structural_findings
from dsource.sources import ArraySource
x, y = np.random.default_rng(0).random((200, 64)), np.arange(200) % 4
audit = check(ArraySource(x, y, validation_data=(x[:50], y[:50])), duration=3600, timeout=3600)
with open_inputs([(x, y)]) as inputs:
    assert structural_findings(inputs.root, "train") == structural_findings(inputs.root, "eval") == ()
print(*(finding.code for finding in audit.findings))
"""


def test_a_stored_audit_opens_and_its_text_stays_text():
    stored = json.loads((Path(__file__).parent / "samples" / "audit-1.json").read_text())
    audit = Audit.from_dict(stored)
    assert Audit.from_dict(json.loads(audit.to_json())) == audit
    text = audit_text(audit)
    assert "[red]\\x1b[2J" in text
    assert "train: 2 epochs of 200 of 2,400 examples" in text
    assert "split-leak: there is no eval data" in text


def test_every_code_is_accounted_for(kit):
    audit = kit.check(kit.shuffled().cache().batch(20), False, ignore=["memory"])
    outcomes = [
        *audit.passed,
        *audit.ignored,
        *audit.inapplicable,
        *(one.code for one in (*audit.findings, *audit.suspicions, *audit.skipped)),
    ]
    assert len(outcomes) == len(set(outcomes)) == 26
    assert [(reading.mode, reading.examples, reading.complete) for reading in audit.readings] == [
        ("train", (400, 400), True)
    ]


def test_only_checks_that_could_have_failed_are_passed(kit):
    texts = np.array([f"review number {index}" for index in range(500)], object)
    audit = kit.check(kit.shuffled(texts).batch(20), kit.held_out(texts).batch(20))
    for_other_data = {"channel-order", "rescaled-twice", "mask-misaligned", "boxes-misaligned", "mixed-sample-rates"}
    assert for_other_data | {"non-finite", "steps-mismatch", "cache-never-fills"} <= set(audit.inapplicable)
    assert {"split-leak", "frozen-order", "class-coverage"} <= set(audit.passed)
    assert f"Read all of train and all of eval. Checks: {len(audit.passed)} passed" in audit_text(audit)


def test_infer_is_read_only_if_it_has_data_of_its_own(kit):
    def modes(for_infer):
        batches = {"train": [(kit.x[:400], kit.y[:400])], "eval": [(kit.x[400:], kit.y[400:])], "infer": [for_infer]}
        return [reading.mode for reading in check(lambda mode: batches[mode], duration=3600).readings]

    assert modes(kit.x[400:]) == ["train", "eval"]
    assert modes(1 - kit.x[400:]) == ["train", "eval", "infer"]


def test_assert_sound_raises_the_report(kit):
    frozen = kit.shuffled().cache().batch(20)
    with pytest.raises(AssertionError, match=r"(?s)1 finding.*frozen-order.*Fix: "):
        assert_sound(frozen)
    assert assert_sound(frozen, ignore="frozen-order").ignored == ("frozen-order",)


def test_bad_input(kit):
    with pytest.raises(DsourceError, match="no check called 'frozen'"):
        kit.check(ignore=["frozen"])
    with pytest.raises(DsourceError, match="max_examples"):
        kit.check(max_examples=0)
    with pytest.raises(DsourceError, match="eval mode: The data set is empty"):
        kit.check(None, kit.held_out().skip(100).batch(20))
    with pytest.raises(DsourceError, match="data sets, not arrays"):
        check(kit.train().window(4))


def test_a_stalled_source_hits_the_timeout(kit, release):
    class Stuck:
        def __iter__(self):
            release.wait()
            yield kit.x, kit.y

    with pytest.raises(DsourceError, match="No batch arrived"):
        kit.check(Stuck(), timeout=0.3)


@pytest.mark.parametrize("stuck_mode", ["eval", "infer"])
def test_a_stuck_mode_names_its_own_line(kit, release, stuck_mode):
    def wait(x):
        release.wait()
        return x

    class Stuck(DataSource):
        def get_inputs(self, mode, batch_size=None):
            if mode != stuck_mode:
                return [(kit.x, kit.y)]
            return kit.held_out().map(lambda x, y: tf.numpy_function(wait, [x], tf.float32)).batch(20)

    with pytest.raises(DsourceError, match=r"(?s)`map` stage is stuck.*numpy_function.*release\.wait"):
        check(Stuck, timeout=0.5)


def test_a_one_shot_generator_is_not_used_up_silently(kit):
    audit = check((kit.x[i : i + 20], kit.y[i : i + 20]) for i in range(0, 400, 20))
    assert audit.readings[0].examples == (400,)
    assert "used it up" in audit.notes[0]
    assert "frozen-order" in {skipped.code for skipped in audit.skipped}


def test_generator_methods_are_called_again_and_a_dropped_remainder_shows(kit):
    class Rows(DataSource):
        def get_inputs(self, mode, batch_size=None):
            rows = np.random.permutation(400) if mode == "train" else np.arange(400, 500)
            for part in rows[: len(rows) // batch_size * batch_size].reshape(-1, batch_size) if batch_size else rows:
                yield kit.x[part], kit.y[part]

    (finding,) = check(Rows, duration=3600).findings
    assert (finding.code, finding.source) == ("eval-unstable", "def get_inputs(self, mode, batch_size=None):")


def test_an_endless_seeded_generator_is_sound(kit):
    def batches():
        rng = np.random.default_rng(0)
        while True:
            yield from ((kit.x[rows], kit.y[rows]) for rows in rng.permutation(400).reshape(-1, 20))

    audit = assert_sound(batches, max_examples=2000, duration=3600)
    assert audit.readings[0].limit == "endless"
    assert "frozen-order" in audit.passed


def test_numpy_sources_need_no_tensorflow():
    done = subprocess.run([sys.executable, "-c", WITHOUT_TENSORFLOW], capture_output=True, text=True)
    assert done.stdout == "split-leak\n", done.stderr


@given(st.lists(st.lists(st.integers(1, 3), max_size=3), min_size=1, max_size=8), st.integers(0, 2))
def test_an_example_has_one_hash_however_it_is_batched(examples, padding):
    ragged = tf.ragged.constant(examples, tf.int32, ragged_rank=1)
    layouts = ([ragged], [np.pad(ragged.to_tensor(), [(0, 0), (0, padding)])], [np.int32([row]) for row in examples])
    keys = []
    for batches in layouts:
        epoch = Epoch(batched=True)
        for batch in batches:
            epoch.add(batch)
        keys.append(epoch.keys.tolist())
    assert keys[0] == keys[1] == keys[2]
    assert len(set(keys[0])) == len(set(map(tuple, examples)))


@pytest.mark.parametrize(
    ("build", "mode", "codes"),
    [
        (lambda kit: kit.train().map(kit.jitter).cache().shuffle(9), "train", ["frozen-augmentation"]),
        (lambda kit: kit.shuffled().map(lambda x, y: x + np.random.rand()), "train", ["frozen-augmentation"]),
        (lambda kit: kit.shuffled().cache(), "train", ["frozen-order"]),
        (lambda kit: kit.train().batch(20).shuffle(9), "train", ["frozen-batches"]),
        (lambda kit: kit.train().repeat().cache(), "train", ["cache-never-fills"]),
        (lambda kit: kit.train().cache().take(9), "train", ["cache-never-fills"]),
        (lambda kit: kit.train().repeat(10**9).cache(), "train", ["memory"]),
        (lambda kit: kit.train().map(kit.jitter).batch(32, drop_remainder=True), "eval", ["eval-unstable"] * 2),
        (lambda kit: kit.train().batch(20), "train", []),
        (lambda kit: kit.shuffled().cache(), "eval", []),
        (lambda kit: tf.data.Dataset.range(999).batch(10).shuffle(9), "train", []),
        (lambda kit: kit.train().cache().shuffle(9).map(kit.jitter).batch(20).shuffle(2), "train", []),
    ],
)
def test_what_the_graph_alone_shows(kit, build, mode, codes):
    assert [finding.code for finding in structural_findings(read_pipeline(build(kit)), mode)] == codes


def test_a_cache_that_the_other_half_of_a_split_reads_is_sound(kit):
    cached = kit.train().cache()
    first, _second = cached.take(300), cached.skip(300)
    assert structural_findings(read_pipeline(first), "train") == ()
