from pathlib import Path

import numpy as np

from dsource.sources import DemoSource, digits


def test_contract_and_repair(keeps_contract, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(digits, "_COUNTS", {"train": 20, "val": 10})
    source = DemoSource()
    keeps_contract(source)
    lost, kept = map(Path, source.get_example_ids("train")[:2])
    content, written = lost.read_bytes(), kept.stat().st_mtime_ns
    lost.unlink()
    DemoSource()
    assert (lost.read_bytes(), kept.stat().st_mtime_ns) == (content, written)


def test_digits_can_be_learned():
    source = DemoSource(image_size=16)
    (x, y), (held_x, held_y) = source.get_examples("train", range(500)), source.get_examples("eval", range(100))
    x, held_x = ((images.mean(-1) > 0.45).reshape(len(images), -1) for images in (x, held_x))
    nearest = (held_x[:, None] ^ x).sum(-1).argmin(1)
    assert np.mean(y[nearest] == held_y) > 0.6
