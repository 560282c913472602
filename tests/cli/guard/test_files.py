"""No file that existed changes, whoever writes it, and the script still sees its own writes."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import textwrap

import pytest

# It goes straight to the C library, by no function that dsource could know.
UNKNOWN_WRITER = """
    import ctypes, subprocess
    libc = ctypes.CDLL(None)
    def save():
        descriptor = libc.open(b"best.keras", os.O_WRONLY | os.O_TRUNC)
        assert libc.write(descriptor, b"junk", 4) == 4 and libc.close(descriptor) == 0
        assert open("best.keras").read() == "junk" == subprocess.check_output(["cat", "best.keras"], text=True)
        assert libc.close(libc.creat(b"draft", 0o644)) == 0 and libc.rename(b"draft", b"notes.txt") == 0
        assert os.path.getsize("notes.txt") == 0
    assert libc.unlink(b"old.bin") == 0 and not os.path.exists("old.bin")
    train(save)
"""


def test_a_writer_that_the_guard_has_never_heard_of(guarded):
    guarded.write({"notes.txt": "mine", "old.bin": "old"})
    done = guarded.run(UNKNOWN_WRITER)
    assert (done.status, done.changed) == (0, set()), done.stderr
    assert "failed" not in done.stdout
    assert "kept your code from changing best.keras, notes.txt, old.bin." in done.stderr
    assert ("There is no overlay here" in done.stderr) == (guarded.level == "syscalls")


def test_a_thread_may_name_itself_as_those_of_cuda_do(guarded):
    script = """
        import ctypes, threading
        libc, path = ctypes.CDLL(None), f"/proc/self/task/{threading.get_native_id()}/comm"
        def name_thread():
            descriptor = libc.open(path.encode(), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
            assert libc.write(descriptor, b"cuda-EvtHandlr", 14) == 14 and libc.close(descriptor) == 0
            assert open("/proc/thread-self/comm").read().strip() == "cuda-EvtHandlr"
        name_thread()
        train(name_thread)
    """
    done = guarded.run(script)
    assert (done.status, done.changed) == (0, set()), done.stderr
    assert "failed" not in done.stdout and "kept your code" not in done.stderr


SOUND = """
    import glob, pathlib, shutil, sqlite3, subprocess, tempfile
    import h5py, pyarrow as pa, pyarrow.parquet as pq

    shutil.rmtree("out")
    os.mkdir("out")
    assert os.listdir("out") == []
    open("out/model.bin", "w").write("new")
    open("train.log", "w").write("new")
    with open("train.log", "a") as log:
        log.write(" and more")
    assert pathlib.Path("train.log").read_text() == "new and more"

    for number in range(3):
        np.save(f"out/{number}.npy", batches[number])
    assert sorted(glob.glob("out/*")) == ["out/0.npy", "out/1.npy", "out/2.npy", "out/model.bin"]
    for name in ("rows.parquet", "best.keras"):
        pq.write_table(pa.table({"a": [1, 2]}), name)
        assert pq.read_table(name)["a"].to_pylist() == [1, 2]
    with h5py.File("history.h5", "w") as file:
        file["loss"] = [1.0]
    assert h5py.File("history.h5")["loss"][0] == 1

    assert sqlite3.connect("file:rows.db?mode=ro", uri=True).execute("select x from t").fetchall() == [(1,)]
    with sqlite3.connect("rows.db") as database:
        database.execute("insert into t values (2)")
    assert sqlite3.connect("rows.db").execute("select count(*) from t").fetchone() == (2,)
    assert sqlite3.connect("huge.db").execute("select x from t").fetchall() == [(1,)]
    numbers = np.memmap("numbers.bin", "uint8")
    numbers[:] = 7
    numbers.flush()

    shutil.copytree("package", "out/package")
    assert os.path.exists("out/package/__pycache__/module.pyc")
    os.rename("package", "renamed")
    assert not os.path.exists("package") and open("renamed/module.py").read() == "code"
    subprocess.run("tr a-z A-Z < renamed/module.py > out/upper.txt && rm train.log", shell=True, check=True)
    assert open("out/upper.txt").read() == "CODE" and not os.path.exists("train.log")
    subprocess.run([sys.executable, "-c", "assert open('out/model.bin').read() == 'new'"], check=True)
    with tempfile.NamedTemporaryFile("w", delete=False) as draft:
        draft.write("replaced")
    os.replace(draft.name, "optax.py")
    os.chmod("t.py", 0o600)
    os.symlink("out", "latest")
    assert open("optax.py").read() == "replaced" and open("latest/model.bin").read() == "new"
    train()
"""


def test_sound_scripts_work_as_they_would_and_change_nothing(guarded):
    files = ("out/model.bin", "out/deep/old.txt", "train.log", "history.h5", "package/__pycache__/module.pyc")
    guarded.write(dict.fromkeys(files, "old") | {"package/module.py": "code", "numbers.bin": "1234"})
    database = sqlite3.connect(guarded.folder / "rows.db")
    database.executescript("create table t(x); insert into t values(1);")
    database.close()
    huge = guarded.temporary.parent / "huge.db"
    shutil.copy(guarded.folder / "rows.db", huge)
    os.truncate(huge, 3 * 2**30)  # It is sparse, and takes no room.
    done = guarded.run(SOUND.replace('"huge.db"', repr(str(huge))))
    assert (done.status, done.changed) == (0, set()), done.stderr


def test_a_write_that_cannot_be_diverted_is_refused_in_dsources_name(project):
    script = "import subprocess\nos.link('best.keras', 'second')\nopen('second', 'w').write('junk')\ntrain()"
    done = project.run(script, DSOURCE_GUARD="syscalls")
    assert (done.status, done.changed) == (2, set())
    assert "dsource refused" in done.stderr and "best.keras" in done.stderr and "t.py:" in done.stderr


def test_without_the_kernel_a_script_does_not_train_unless_the_user_says_so(project):
    forbid = textwrap.dedent("""
        import errno, os, sys
        from dsource.cli.guard import overlay, seccomp
        def refuse(*_):
            raise OSError(errno.EPERM, "not allowed")
        seccomp.stop_calls, overlay.enter_own_mounts = refuse, lambda _: False
        del sys.argv[1:5]  # The Python that would have been started.
        import dsource.cli.__main__
    """)
    project.write({"../forbid.py": forbid})
    script = "def save():\n    print('SAVED', file=sys.stderr)\n    open('best.keras', 'w').close()\ntrain(save)"
    command = "profile t.py -v --duration 0.2s --json -"
    done = project.run(script, command, before=(sys.executable, "../forbid.py"))
    assert (done.status, done.changed) == (0, set()), done.stderr
    assert "only Python's own writes" in done.stderr and "SAVED" not in done.stderr
    assert "DSOURCE_GUARD=python" in json.loads(done.stdout)["notes"][0]
    done = project.run(script, command, DSOURCE_GUARD="python")
    assert (done.status, done.changed) == (0, set()) and "SAVED" in done.stderr


@pytest.mark.skipif(not shutil.which("setpriv") or os.geteuid(), reason="drops root's rights")
def test_a_user_without_rights_gets_the_overlay_too(project, levels):
    without_rights = ("setpriv", "--bounding-set=-sys_admin", "--inh-caps=-sys_admin")
    if "overlay" not in levels or subprocess.run([*without_rights, "unshare", "-rm", "true"]).returncode:
        pytest.skip("this system allows no user namespace")
    project.write({"runs/first/model": "old"})
    script = "os.rename('runs', 'earlier')\nassert os.listdir('earlier') == ['first']\nopen('best.keras', 'w')\ntrain()"
    done = project.run(script, before=without_rights)
    assert (done.status, done.changed) == (0, set()) and "no overlay" not in done.stderr, done.stderr


def test_outputs_are_delivered_even_if_the_script_removes_their_folder(guarded):
    guarded.write({"out/earlier.json": "{}"})
    done = guarded.run(
        "import shutil\nshutil.rmtree('out')\ntrain()", "profile t.py --duration 0.2s --json out/run.json"
    )
    assert (done.status, done.changed) == (0, {"out/run.json"}), done.stderr
    assert json.loads((guarded.folder / "out/run.json").read_text())["kind"] == "profile"


def test_caches_keep_what_the_start_up_put_there_and_no_checkpoint(guarded):
    (guarded.home / ".cache").mkdir()
    (guarded.home / ".cache/earlier.bin").write_text("old")
    script = """
        import pathlib
        def put(name):
            path = pathlib.Path.home() / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("new")
        put(".cache/data/set.npz"), put(".cache/earlier.bin"), put("notes.txt")
        train(lambda: (put(".cache/runs/checkpoint.pt"), put(".triton/kernel.so")))
    """
    assert guarded.run(script).status == 0
    kept = {str(path.relative_to(guarded.home)): path.read_text() for path in guarded.home.rglob("*") if path.is_file()}
    assert kept == {".cache/data/set.npz": "new", ".cache/earlier.bin": "old", ".triton/kernel.so": "new"}


@pytest.mark.parametrize("command", ["check t.py --json t.py", "check t.py:batches --html t.py"])
def test_an_output_may_not_replace_an_input(project, command):
    done = project.run("", command)
    assert (done.status, done.changed) == (2, set()) and "would replace" in done.stderr


@pytest.mark.skipif(os.name != "posix" or os.geteuid(), reason="mounts a small disk")
@pytest.mark.parametrize("full", ["temporary", "project/out"])
def test_a_full_disk_is_named(project, full):
    folder = project.folder.parent / full
    folder.mkdir(exist_ok=True)
    fill = f"cat /dev/zero > {folder}/filler 2> /dev/null;" * (full != "temporary")
    small_disk = ("unshare", "-m", "sh", "-c", f'mount -t tmpfs -o size=1m none {folder}; {fill} exec "$@"', "-")
    script = "open('best.keras', 'wb').write(bytes(2**22))\n" * (full == "temporary") + "train()"
    done = project.run(
        script, f"profile t.py --duration 0.1s --json {project.folder}/{'out/' * bool(fill)}r.json", small_disk
    )
    assert (done.status, done.changed) == (2, set())
    assert str(folder) in done.stderr and "room" in done.stderr and len(done.stderr.splitlines()) < 8


def test_a_link_to_the_latest_checkpoint_can_be_replaced(guarded):
    (guarded.folder / "latest").symlink_to("best.keras")
    script = """
def save():
    with open("new.keras", "w") as file:
        file.write("junk")
    os.remove("latest")
    os.symlink("new.keras", "latest")
    assert open("latest").read() == "junk"
train(save)
"""
    done = guarded.run(script)
    assert (done.status, done.changed, "failed" in done.stdout) == (0, set(), False), done.stderr
