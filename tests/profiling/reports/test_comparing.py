from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsource.profiling.comparing import compare, match_stages
from dsource.profiling.reports.profile import StageReport, StepTimes


def pipeline(*calls, first_line=1):
    """Stages from calls such as `map(decode)`, one a line."""
    stages = []
    for index, call in enumerate(calls):
        stage, _, argument = call.rstrip(")").partition("(")
        function = "<lambda>" if argument.startswith("lambda") else argument if stage in ("map", "filter") else None
        place = {"file": "train.py", "line": first_line + index, "source": call}
        stages.append(StageReport(id=index, feeds=index + 1, stage=stage, function=function, **place))
    return stages


def matched(before, after):
    return [(old and old.source, new and new.source) for old, new in match_stages(before, after)]


def test_a_stage_added_at_the_line_of_another_is_new():
    before, after = pipeline("map(decode)", "batch(8)"), pipeline("map(check)", "map(decode)", "batch(8)")
    assert matched(before, after) == [(None, "map(check)"), ("map(decode)",) * 2, ("batch(8)",) * 2]


def test_lambdas_are_told_apart_by_their_text():
    before, after = pipeline("map(lambda a)", "map(lambda b)"), pipeline("map(lambda b)")
    assert matched(before, after) == [("map(lambda a)", None), ("map(lambda b)",) * 2]


def test_a_moved_stage_is_followed():
    before, after = pipeline("map(decode)", "filter(keep)"), pipeline("filter(keep)", "map(decode)")
    assert matched(before, after) == [("filter(keep)",) * 2, ("map(decode)",) * 2]


def test_edited_stages_are_known_by_their_place_when_lines_move():
    before = pipeline("range(9)", "map(slow)", "cache()", "batch(8)")
    after = pipeline("range(9)", "map(fast)", "batch(64)", first_line=30)
    assert matched(before, after) == [
        ("range(9)", "range(9)"),
        ("map(slow)", "map(fast)"),
        ("cache()", None),
        ("batch(8)", "batch(64)"),
    ]


calls = st.lists(st.sampled_from(["map(a)", "map(b)", "map(lambda x)", "batch(2)", "batch(4)", "cache()"]), max_size=8)


@given(calls, calls)
def test_every_stage_appears_once_and_pairs_are_of_one_kind(old_calls, new_calls):
    before, after = pipeline(*old_calls), pipeline(*new_calls)
    pairs = match_stages(before, after)
    assert sorted(old.id for old, _ in pairs if old) == list(range(len(before)))
    assert [new for _, new in pairs if new] == after
    assert all(old.stage == new.stage for old, new in pairs if old and new)


def test_real_steps_are_compared_where_the_model_is_the_same(profile):
    result = compare(profile, replace(profile, step_ms=StepTimes(real=22.0, dummy=5.0, input=38.0)), max_slowdown=0.1)
    assert (result.basis, result.per, result.comparable, result.notes) == ("real", "batch", True, ())
    assert result.slowdown == pytest.approx(0.1)
    assert not result.too_slow


@pytest.mark.parametrize(("consumer", "real"), [("resnet", 90.0), (None, None)])
def test_the_input_alone_is_compared_where_it_is_not(profile, consumer, real):
    result = compare(profile, replace(profile, consumer=consumer, step_ms=StepTimes(real=real, input=38.0)))
    assert (result.basis, result.slowdown) == ("input", 1)
    assert "input alone is compared" in result.notes[0]


def test_different_batch_sizes_are_compared_per_example(profile):
    stages = tuple(replace(stage, load_ms=stage.load_ms * 2) for stage in profile.stages)
    double = replace(profile, batch_size=64, stages=stages, step_ms=StepTimes(real=40.0, dummy=10.0, input=38.0))
    result = compare(profile, double)
    assert (result.per, result.slowdown) == ("example", 0)
    assert (result.stages[3].before_ms, result.stages[3].after_ms) == (0.5, 0.5)


def test_a_fixed_step_time_does_not_flatter_a_larger_batch(profile):
    waiting = replace(profile, machine=replace(profile.machine, backend=None))
    assert compare(waiting, replace(waiting, batch_size=64)).basis == "input"


def test_runs_on_different_machines_are_not_comparable(profile):
    result = compare(profile, replace(profile, mode="eval", machine=replace(profile.machine, cores=64)))
    assert not result.comparable
    assert result.notes == ("The modes differ: train and eval.", "The machines differ: 2 and 64 cores.")
