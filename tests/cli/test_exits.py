import signal
import subprocess
import sys

STUCK = """
import signal, sys, time
from dsource.cli import exits
exits._GRACE_SECONDS = 0.1
# A handler that does nothing stands in for a native call that never returns to Python.
signal.signal(signal.SIGINT, lambda *_: None)
exits.enforce_interrupts()
print("stuck", flush=True)
time.sleep(600)
"""


def test_ctrl_c_ends_a_process_that_never_raises_keyboard_interrupt(tmp_path):
    with subprocess.Popen([sys.executable, "-c", STUCK], cwd=tmp_path, stdout=subprocess.PIPE, text=True) as run:
        try:
            assert run.stdout.readline() == "stuck\n"
            run.send_signal(signal.SIGINT)
            assert run.wait(60) == 130
        finally:
            run.kill()
