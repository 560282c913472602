import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsource.errors import DsourceError
from dsource.profiling import load_report
from dsource.profiling.results import MAX_BYTES


def test_the_first_release_s_files_open(samples):
    assert load_report(samples / "profile.json").choke.parts[0].name == "DecodeJpeg"
    assert load_report(samples / "tune.json").changes[0].edits[0].line == 12
    assert load_report(samples / "check.json").readings[0].examples == (6000, 6000)
    assert load_report(samples / "compare.json").slowdown == -0.5


def test_a_report_round_trips(report, tmp_path):
    report.save(tmp_path / "run.json")
    assert load_report(tmp_path / "run.json") == report


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_files_from_windows_read_the_same(profile, tmp_path, encoding):
    (tmp_path / "run.json").write_bytes(profile.to_json().replace("\n", "\r\n").encode(encoding))
    assert load_report(tmp_path / "run.json") == profile


def test_keys_from_a_later_release_are_ignored(profile, tmp_path):
    fields = json.loads(profile.to_json())
    fields["later"] = fields["stages"][0]["later"] = 1
    (tmp_path / "run.json").write_text(json.dumps(fields))
    assert load_report(tmp_path / "run.json") == profile


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: "", "is empty"),
        (lambda text: text[:900], "cut off"),
        (lambda text: "<!doctype html>", "is a page"),
        (lambda text: "Loading...\n" + text, "not JSON.*line 1"),
        (lambda text: "[" * 100_000, "too deep"),
        (lambda text: "[1]", 'no "schema"'),
        (lambda text: text.replace('"schema": 1', '"schema": 2'), "schema 2.*Upgrade"),
        (lambda text: text.replace('"kind": "profile"', '"kind": "score"'), "kind 'score'"),
        (lambda text: text.replace('"real": 20.0', '"real": NaN'), "damaged at step_ms.real"),
        (lambda text: text.replace('"verdict"', '"other"'), "damaged at verdict"),
    ],
)
def test_a_bad_file_gets_its_cause(profile, tmp_path, damage, message):
    (tmp_path / "run.json").write_text(damage(profile.to_json()))
    with pytest.raises(DsourceError, match=message):
        load_report(tmp_path / "run.json")


def test_missing_binary_and_oversized_files_are_refused(tmp_path):
    with pytest.raises(DsourceError, match="No such file"):
        load_report(tmp_path / "run.json")
    (tmp_path / "run.json").write_bytes(b"\x89PNG\r\n")
    with pytest.raises(DsourceError, match="not whole text"):
        load_report(tmp_path / "run.json")
    with (tmp_path / "run.json").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(DsourceError, match="over 32 MiB"):
        load_report(tmp_path / "run.json")


@given(st.data())
def test_a_file_cut_anywhere_is_refused(profile, tmp_path, data):
    content = profile.to_json().encode(data.draw(st.sampled_from(["utf-8", "utf-16"])))
    (tmp_path / "run.json").write_bytes(content[: data.draw(st.integers(0, len(content) - 1))])
    with pytest.raises(DsourceError):
        load_report(tmp_path / "run.json")
