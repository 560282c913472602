import importlib
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = {"dsource": "dsource", "models": "dsource/models", "profiling": "dsource/profiling", "cli": "dsource/cli"}


def test_the_install_without_tensorflow_leaves_out_only_what_serves_it():
    def names(requirements):
        return {re.match(r"[\w-]*", requirement)[0] for requirement in requirements}

    needed = names(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    listed = names((ROOT / "without-tensorflow.txt").read_text().splitlines())
    for_datasets = {"tensorflow-datasets", "tensorflow-metadata", "googleapis-common-protos", "importlib-resources"}
    assert needed - listed == {"tensorflow", "grpcio", *for_datasets}


def test_the_wheel_holds_the_whole_tree_under_one_name_and_runs_elsewhere(tmp_path):
    source = tmp_path / "source"
    expected = set()
    for folder, packaged in FOLDERS.items():
        copy = shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__", ".*"))
        expected |= {f"{packaged}/{path.relative_to(copy).as_posix()}" for path in copy.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True, capture_output=True
    )

    with zipfile.ZipFile(next((source / "dist").glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        wheel.extractall(tmp_path / "site")
    code = "import dsource.cli.main as cli; print(cli.__file__); cli.main(['profile', '--help'])"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    shown = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True)
    assert shown.startswith(str(tmp_path / "site"))
    assert "--step-time" in shown


@pytest.mark.parametrize("package", ["dsource", "dsource.sources", "dsource.models", "dsource.profiling"])
def test_every_public_name_exists_and_is_documented(package):
    module = importlib.import_module(package)
    manual = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "docs").glob("*.md"))
    assert [name for name in module.__all__ if not getattr(module, name).__doc__ or name not in manual] == []
