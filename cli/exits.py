"""Ending the process even while TensorFlow is stuck reading data."""

import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from typing import NoReturn

INTERRUPTED = 130
_GRACE_SECONDS = 8


def exit_now(status: int) -> NoReturn:
    """A normal exit would wait for a stuck tf.data iterator forever."""
    for worker in multiprocessing.active_children():
        worker.terminate()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def enforce_interrupts() -> None:
    """Python raises KeyboardInterrupt only between native calls, so end a process that does not get that far."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)

    def watch() -> None:
        with reader, writer:
            while signal.SIGINT not in reader.recv(64):
                pass
            time.sleep(_GRACE_SECONDS)
            print("Interrupted.", file=sys.stderr)
            exit_now(INTERRUPTED)

    threading.Thread(target=watch, name="dsource-interrupts", daemon=True).start()
