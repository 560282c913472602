"""Commands in processes of their own, since only those get the kernel's protection."""

import os
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import psutil
import pytest

# Stands in for optax, so that a step needs no framework and its seconds of importing.
START = """\
import os, sys, time
import numpy as np, optax
batches = [np.full((4, 2), n, "float32") for n in range(6)]
def train(after_step=lambda: None, data=batches):
    for epoch in range(2):
        for batch in data:
            optax.apply_updates()
            after_step()
"""
# Tests that are run in the background inherit an ignored Ctrl-C.
LAUNCH = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); import dsource.cli.__main__"


def contents(folder):
    """Each file's bytes, rights and time, and the names of the folders."""
    found = {}
    for path in folder.rglob("*"):
        status = path.lstat()
        found[str(path.relative_to(folder))] = path.is_file() and (
            path.read_bytes(),
            status.st_mode,
            status.st_mtime_ns,
        )
    return found


class Project:
    def __init__(self, root, level):
        self.folder, self.temporary, self.home = (root / name for name in ("project", "temporary", "home"))
        for folder in (self.folder, self.temporary, self.home):
            folder.mkdir()
        self.level = level
        self.write({"optax.py": "def apply_updates(*values):\n    pass\n", "best.keras": "trained"})

    def write(self, files):
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text)

    def line_of(self, mark):
        return (self.folder / "t.py").read_text().split(mark)[0].count("\n") + 1

    def start(self, script, command="profile t.py --duration 0.3s --json -", before=(), **variables):
        self.write({"t.py": START + textwrap.dedent(script)})
        self._before = contents(self.folder)
        environment = os.environ | {
            "TMPDIR": str(self.temporary),
            "STARTED_FOR": str(self.folder),
            "HOME": str(self.home),
        }
        environment |= {"XDG_CACHE_HOME": "", "DSOURCE_GUARD": self.level, "PYTHONDONTWRITEBYTECODE": "", **variables}
        return subprocess.Popen(
            [*before, sys.executable, "-P", "-c", LAUNCH, *command.split()],
            cwd=self.folder,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def finish(self, process):
        """Return the ended command with the files that it changed, having checked that it left nothing behind."""
        try:
            stdout, stderr = process.communicate(timeout=180)
        finally:
            process.kill()
            left = psutil.wait_procs(self.processes(), timeout=2)[1]
            for other in left:
                other.kill()
        assert (left, list(self.temporary.glob("dsource-*"))) == ([], []), stderr
        assert "Traceback" not in stderr, stderr
        after = contents(self.folder)
        changed = {name for name in self._before | after if self._before.get(name) != after.get(name)}
        return SimpleNamespace(status=process.returncode, stdout=stdout, stderr=stderr, changed=changed)

    def run(self, *args, **kwargs):
        return self.finish(self.start(*args, **kwargs))

    def processes(self):
        found = psutil.process_iter(["environ"])
        return [each for each in found if (each.info["environ"] or {}).get("STARTED_FOR") == str(self.folder)]


@pytest.fixture(scope="session")
def levels(tmp_path_factory):
    """The protections that this system allows."""
    if sys.platform != "linux":
        pytest.skip("needs Linux")
    script = "train()\nprint(open(os.environ['DSOURCE_SCRATCH'] + '/fact-level').read()[:-1], file=sys.stderr)"
    best = Project(tmp_path_factory.mktemp("levels"), "").run(script, "profile t.py -v --duration 0.1s").stderr.split()
    return next((found for found in (["overlay", "syscalls"], ["syscalls"]) if found[0] in best), [])


@pytest.fixture(params=["overlay", "syscalls"])
def guarded(request, tmp_path, levels):
    """A project under each of the kernel's protections."""
    if request.param not in levels:
        pytest.skip(f"this system does not allow the {request.param} guard")
    return Project(tmp_path, request.param)


@pytest.fixture
def project(tmp_path, levels):
    """A project under the best protection."""
    if not levels:
        pytest.skip("this system allows no guard by the kernel")
    return Project(tmp_path, "")
