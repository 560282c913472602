"""The largest waste leads, in the terminal, on the page and in a comparison."""

import dataclasses

import pytest
from rich.console import Console

from dsource.profiling import load_report
from dsource.profiling.comparing import compare
from dsource.profiling.reports.profile import Waste

RECOMPILE = Waste(kind="recompile", share=0.6, file="train.py", line=7, source="pad(<b>)", fix="Pad to [64, 128].")


@pytest.fixture
def healthy(profile):
    return dataclasses.replace(profile, verdict="compute-bound", stall_fraction=0.01, choke=None)


@pytest.fixture
def compiling(healthy):
    return dataclasses.replace(healthy, waste=(RECOMPILE, Waste(kind="padding", share=0.2, fix="Cut it.")))


def shown(report):
    console = Console(width=200)
    with console.capture() as capture:
        console.print(report)
    return capture.get()


def test_waste_is_saved_and_older_files_have_none(profile, compiling, tmp_path):
    compiling.save(tmp_path / "run.json")
    assert load_report(tmp_path / "run.json").waste == compiling.waste
    assert profile.waste == ()


def test_a_run_that_compiles_does_not_read_as_healthy(compiling):
    text, page = shown(compiling), compiling.to_html()
    assert text.startswith("Recompiling: 60% of the training")
    assert text.index("train.py:7") < text.index("Pad to [64, 128].") < text.index("20% of the training")
    assert "<h1>Recompiling</h1>" in page
    assert "ds-answer ds-bad" in page
    assert "pad(&lt;b&gt;)" in page
    assert "Nothing needs fixing" not in text + page


def test_a_comparison_counts_compiling(healthy, compiling):
    worse = compare(healthy, compiling, max_slowdown=0.1)
    assert (worse.slowdown, worse.too_slow) == (0, True)
    for text in (shown(worse), worse.to_html()):
        assert "With recompiling, training steps take 2.5× as long" in text
        assert "recompile 60%" in text
    assert "60% less time" in shown(compare(compiling, healthy))
