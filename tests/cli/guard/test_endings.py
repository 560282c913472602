"""However a command ends, no process and no scratch folder outlive it, and none of the script's clean-up runs."""

import json
import os
import signal

import psutil
import pytest

WAITING = """
    import ctypes, multiprocessing, signal, subprocess
    def save(*_):
        print("SAVED", file=sys.stderr)
    lock, mutex = ctypes.CDLL(None).pthread_mutex_lock, ctypes.create_string_buffer(64)
    signal.signal(signal.SIGTERM, save)
    pool = multiprocessing.get_context("fork").Pool(2)
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    os.system("setsid sleep 600 > /dev/null 2>&1 &")
    open("new.txt", "w").close()
    try:
        print("ready", file=sys.stderr)
        WAIT
    finally:
        save()
"""


def start_waiting(project, wait="time.sleep(600)"):
    process = project.start(WAITING.replace("WAIT", wait), "show t.py -v")
    while (line := process.stderr.readline()) != "ready\n":
        assert line
    return process


@pytest.mark.parametrize(
    ("number", "wait"),
    [
        (signal.SIGINT, "time.sleep(600)"),
        (signal.SIGTERM, "time.sleep(600)"),
        # A native call that never returns to Python: locking a mutex twice.
        (signal.SIGINT, "lock(mutex), lock(mutex)"),
    ],
    ids=["ctrl-c", "terminate", "native"],
)
def test_a_signal_ends_a_script_without_its_clean_up(project, number, wait):
    process = start_waiting(project, wait)
    os.killpg(process.pid, number)
    done = project.finish(process)
    assert (done.status, done.changed) == (128 + number, set())
    assert done.stderr.count("Interrupted.") == 1 and "SAVED" not in done.stderr


@pytest.mark.parametrize("victim", ["command", "group", "worker"])
def test_after_sigkill_nothing_lives_on(guarded, victim):
    process = start_waiting(guarded)
    worker = psutil.Process(process.pid).children()[0].children()[0]
    os.kill({"command": process.pid, "group": -process.pid, "worker": worker.pid}[victim], signal.SIGKILL)
    done = guarded.finish(process)
    assert (done.status, done.changed) == (-signal.SIGKILL, set())


def test_the_next_command_cleans_up_after_one_that_was_killed_with_its_keeper(guarded):
    process = start_waiting(guarded)
    own = [each for each in guarded.processes() if each.name() != "sleep"]
    for act in (psutil.Process.suspend, psutil.Process.kill):
        list(map(act, own))
    process.wait()
    assert list(guarded.temporary.glob("dsource-*")) and guarded.processes()
    done = guarded.run("", "--version")
    assert done.stdout == "dsource, version 0.2.0\n" and not (guarded.folder / "new.txt").exists()
    process.communicate()


LINGERING = """
    import atexit, multiprocessing, threading, weakref
    def save(*_):
        print("SAVED", file=sys.stderr)
    class Saver:
        __del__ = save
    saver = Saver()
    atexit.register(save)
    threading.Thread(target=time.sleep, args=[600], daemon=True).start()
    multiprocessing.get_context("fork").Process(target=time.sleep, args=[600], daemon=True).start()
    print("chatter")
    train()
"""


def test_a_script_prints_to_a_log_and_runs_no_exit_handler(project):
    done = project.run(LINGERING)
    assert (done.status, done.stderr, json.loads(done.stdout)["schema"]) == (0, "", 1)


def test_the_log_is_shown_if_the_script_fails(project):
    done = project.run("print('loading \\x1b]0;x')\nos.system('echo from a program')\n1 / 0  # here\ntrain()")
    assert done.status == 2 and f"t.py:{project.line_of('# here')}" in done.stderr
    assert done.stderr.endswith("ended with:\n  loading \\x1b]0;x\n  from a program\n")


@pytest.mark.parametrize(
    ("start", "message"),
    [
        ("import tf_keras\n    tf_keras.Model().fit()", "Keras 2"),
        ("os.wait() if os.fork() else train()", "in another process"),
        (
            "import multiprocessing\n    multiprocessing.get_context('spawn').Process(target=train).start()",
            "in another",
        ),
    ],
    ids=["keras-2", "fork", "spawn"],
)
def test_training_that_cannot_be_followed_does_not_go_on(project, start, message):
    project.write({"tf_keras.py": "class Model:\n    def fit(self):\n        open('best.keras', 'w').close()\n"})
    done = project.run(f"if __name__ == '__main__':\n    {start}", "show t.py")
    assert (done.status, done.changed) == (2, set())
    assert message in done.stderr and "t.py:" in done.stderr


def test_a_loader_that_is_stuck_in_native_code_is_named(project):
    script = """
        import ctypes
        lock, mutex = ctypes.CDLL(None).pthread_mutex_lock, ctypes.create_string_buffer(64)
        def stuck():
            yield batches[0]
            lock(mutex), lock(mutex)  # here
        train(data=stuck())
    """
    done = project.run(script, "profile t.py --timeout 0.5s")
    assert done.status == 2 and "no batch for" in done.stderr and f"t.py:{project.line_of('# here')}" in done.stderr


def test_a_module_runs_as_under_python_m(project):
    project.write({"pack/__init__.py": "", "pack/part.py": "from t import train", "pack/__main__.py": MAIN})
    done = project.run("", "profile -m pack --duration 0.2s --json - -- --size 8")
    assert done.status == 0 and json.loads(done.stdout)["target"] == "-m pack", done.stderr
    assert "There is no module pack.absent" in project.run("", "check -m pack.absent").stderr


MAIN = "import sys\nfrom .part import train\nassert __name__ == '__main__' and sys.argv[1:] == ['--size', '8']\ntrain()"


def test_a_thread_that_a_cut_has_left_blocked_is_not_waited_for(project):
    script = """
import queue, threading
for epoch in range(3):
    ready = queue.Queue(4)
    thread = threading.Thread(target=lambda: [ready.put(n) for n in range(9000)])
    thread.start()
    for n in range(9000):
        time.sleep(0.002)
        optax.apply_updates(ready.get())
    thread.join()
"""
    assert "waits for a thread" in project.run(script).stdout
