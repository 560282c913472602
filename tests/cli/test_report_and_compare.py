import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from dsource.cli.main import main

SAMPLES = Path(__file__).parents[1] / "profiling" / "reports" / "samples"


@pytest.fixture(autouse=True)
def saved_results(tmp_path, monkeypatch):
    shutil.copytree(SAMPLES, tmp_path, dirs_exist_ok=True)
    slower = json.loads((SAMPLES / "profile.json").read_text())
    slower["step_ms"]["real"], slower["stages"][3]["load_ms"] = 25.0, 21.0
    slower["target"] = slower["stages"][3]["function"] = "[red]\x1b[2Jdecode"
    (tmp_path / "slower.json").write_text(json.dumps(slower))
    monkeypatch.chdir(tmp_path)


def dsource(*arguments):
    return CliRunner().invoke(main, arguments, env={"COLUMNS": "120"})


@pytest.mark.parametrize(
    ("kind", "text"),
    [("profile", "decode"), ("tune", "num_parallel_calls"), ("check", "frozen-order"), ("compare", "50% less")],
)
def test_report_shows_each_kind_and_writes_its_page(kind, text):
    result = dsource("report", f"{kind}.json", "--html", "page.html")
    assert result.exit_code == 0, result.output
    assert text in result.stdout
    assert text in Path("page.html").read_text("utf-8")


def test_a_terminal_that_lacks_a_character_still_gets_the_report():
    result = CliRunner(charset="ascii").invoke(main, ["report", "tune.json"])
    assert result.exit_code == 0
    assert "2.0\\xd7" in result.stdout


def test_neither_command_needs_tensorflow_or_keras():
    script = """
import sys
sys.modules.update(tensorflow=None, keras=None)
from dsource.cli.main import main
for kind in ("profile", "tune", "check"):
    main(["report", f"{kind}.json", "--html", "page.html"], standalone_mode=False)
main(["compare", "profile.json", "slower.json"])
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "25% longer" in run.stdout


@pytest.mark.parametrize(
    "arguments",
    [
        ("report", "profile.json", "--html", "./profile.json"),
        ("compare", "slower.json", "profile.json", "--json", "profile.json"),
    ],
)
def test_a_result_is_not_replaced_by_its_own_report(arguments):
    assert dsource(*arguments).exit_code == 2
    assert Path("profile.json").read_bytes() == (SAMPLES / "profile.json").read_bytes()


def test_compare_shows_the_change_per_stage_and_keeps_names_as_text():
    result = dsource("compare", "profile.json", "slower.json")
    assert result.exit_code == 0
    assert "+5 ms (+31%)" in next(line for line in result.stdout.splitlines() if "map([red]\\x1b[2Jdecode)" in line)


@pytest.mark.parametrize(
    ("limit", "status"),
    [("20%", 1), ("0.2", 1), ("1.2x", 1), ("0", 1), ("25%", 0), ("1.25x", 0), ("0.9x", 2), ("nan", 2), ("fast", 2)],
)
def test_compare_exits_1_only_past_the_limit(limit, status):
    assert dsource("compare", "profile.json", "slower.json", "--max-slowdown", limit).exit_code == status


def test_a_limit_that_may_lack_its_unit_is_spelled_out():
    assert "allows 1,000%" in dsource("compare", "profile.json", "slower.json", "--max-slowdown", "10").stderr


def test_compare_writes_nothing_but_json_to_standard_output():
    result = dsource("compare", "profile.json", "slower.json", "--json", "-", "--max-slowdown", "10%")
    fields = json.loads(result.stdout)
    assert (result.exit_code, fields["schema"], fields["slowdown"]) == (1, 1, 0.25)


def test_compare_takes_only_profiles():
    result = dsource("compare", "profile.json", "check.json")
    assert result.exit_code == 2
    assert "check.json is a result of `check`, not a profile" in result.stderr


def save_with_account(name, steps, **seconds):
    total = sum(seconds.values())
    profile = json.loads((SAMPLES / "profile.json").read_text())
    profile["account"] = [
        {"part": part, "share": each / total, "seconds": each, "file": "t.py", "line": 7, "source": "save(<b>)"}
        for part, each in seconds.items()
    ]
    profile |= {"run_seconds": total, "fits": [{"share": 1.0, "seconds": total, "steps": steps}]}
    Path(name).write_text(json.dumps(profile))


def test_a_report_opens_with_its_account():
    save_with_account("run.json", 1000, callback=5400, step=1800)
    lines = dsource("report", "run.json", "--html", "page.html").stdout.splitlines()
    assert lines[0] == "The run will take about 2 h."
    assert lines[1].split()[:2] == ["callback", "75%"]
    assert "save(&lt;b&gt;)" in Path("page.html").read_text("utf-8")


@pytest.mark.parametrize(("steps", "basis", "slowdown"), [(1000, "run", -0.5), (500, "real", 0.0)])
def test_whole_runs_are_compared_unless_one_trains_less(steps, basis, slowdown):
    save_with_account("before.json", 1000, callback=300, step=300)
    save_with_account("after.json", steps, step=300)
    found = json.loads(dsource("compare", "before.json", "after.json", "--json", "-").stdout)
    assert (found["basis"], found["slowdown"]) == (basis, pytest.approx(slowdown))
