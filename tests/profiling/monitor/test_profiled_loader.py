import inspect
import itertools
import time

import numpy as np
import pytest

from dsource import DsourceError
from dsource.profiling import ProfiledLoader
from dsource.profiling.measure.analysis import Samples, estimate
from dsource.profiling.rehearsal.read_ahead import HeldBatches, LoopRounds


def numbered(count, delay=0.0):
    for number in range(count):
        time.sleep(delay)
        yield np.full((4, 2), number), np.zeros(4)


def train(loader, most_epochs=200):
    """Return each epoch's numbers, up to one epoch after the report is ready."""
    epochs, was_ready = [], False
    while not was_ready and len(epochs) < most_epochs:
        was_ready = getattr(loader, "is_ready", False)
        epochs.append([int(x[0, 0]) for x, _ in loader])
    return epochs


@pytest.mark.parametrize(("wait", "verdict", "stall"), [(0.03, "input-bound", 0.75), (0.0, "compute-bound", 0.0)])
def test_rounds_find_the_stall_and_leave_out_validation(wait, verdict, stall):
    now = 0.0

    def loader():
        nonlocal now
        for number in itertools.count():
            now += wait
            yield np.array([number])

    rounds, batches, seen = LoopRounds(1.0, lambda: now), HeldBatches(loader()), []
    for part in (rounds.warm_up(batches), *(rounds.run(batches, 1000) for _ in range(3))):
        for batch in part:
            seen.append(batch[0])
            now += 0.01 + 5 * (len(seen) % 40 == 0)
    found = estimate(Samples(rounds.lanes, [wait]))
    assert (found.verdict, found.stall) == (verdict, pytest.approx(stall, abs=1e-6))
    assert len(seen) > 40 and seen == list(range(len(seen)))


def test_the_report_names_the_slow_line_and_every_epoch_is_whole():
    loader = ProfiledLoader(lambda: numbered(40, 0.005), duration=0.5)
    assert {tuple(epoch) for epoch in train(loader)} == {tuple(range(40))}
    assert loader.result.verdict == "input-bound"
    assert loader.result.waste[0].line == inspect.getsourcelines(numbered)[1] + 2


@pytest.mark.parametrize("trains_on", [True, False])
def test_a_pass_with_no_batches_left_to_watch_leaves_the_report_to_the_next(monkeypatch, trains_on):
    def has_enough(loader):
        has_a_round = bool(loader._rounds.lanes["real"])
        while has_a_round and len(loader._epoch_starts) == 1 and loader._batches.count < 40:
            loader._batches.read()
        return has_a_round

    monkeypatch.setattr(ProfiledLoader, "_has_enough", has_enough)
    loader = ProfiledLoader(lambda: numbered(40, 0.005), duration=0.5)
    assert (train(loader, 1), loader.is_ready) == ([list(range(40))], False)
    if trains_on:
        assert (train(loader, 1), loader.is_ready) == ([list(range(40))], True)
        assert loader.result.choke.source == "time.sleep(delay)"
    assert loader.result.step_ms.real >= 5


def test_an_iterator_loses_nothing_to_a_break_an_error_or_a_reused_buffer():
    def failing():
        buffer = np.zeros((4, 2))
        for number in range(300):
            buffer[:] = number
            yield buffer
        raise KeyError("late")

    loader, seen = ProfiledLoader(failing(), duration=0.01), []
    with pytest.raises(KeyError, match="late"):
        while True:
            seen += [batch[0, 0] for batch in itertools.islice(loader, 7)]
    assert seen == list(range(294))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_data_loader_keeps_its_shuffled_order(workers):
    torch = pytest.importorskip("torch")
    rows = torch.utils.data.TensorDataset(torch.arange(120).reshape(-1, 1), torch.zeros(120))

    def make():
        generator = torch.Generator().manual_seed(0)
        return torch.utils.data.DataLoader(rows, 4, shuffle=True, generator=generator, num_workers=workers)

    loader = ProfiledLoader(make(), duration=0.02)
    epochs = train(loader)
    assert epochs == train(make(), len(epochs))
    assert (len(loader), loader.batch_size, loader.result.batch_size) == (30, 4, 4)
    assert "collate_fn" in [stage.stage for stage in loader.result.stages]


def test_a_dataset_shows_its_stages_and_keeps_its_order():
    import tensorflow as tf

    def build():
        return tf.data.Dataset.range(120).shuffle(120, seed=1).map(lambda n: ([n], n)).batch(4)

    loader = ProfiledLoader(build, duration=0.05)
    epochs = train(loader)
    assert epochs == train(build(), len(epochs))
    assert {stage.line for stage in loader.result.stages} == {inspect.getsourcelines(build)[1] + 1}


def test_misuse_gets_a_short_error():
    with pytest.raises(DsourceError, match="got a int"):
        ProfiledLoader(3)
    loader = ProfiledLoader(list(numbered(2)))
    assert train(loader, 3) == [[0, 1]] * 3
    with pytest.raises(DsourceError, match="Too few steps"):
        _ = loader.result
