"""Running a function of the user's in such a way that it can be suspended for good.

It is never unwound. An exception would leave the `with` blocks that keep its data open, and run its clean-up.
"""

import abc
import ast
import contextlib
import contextvars
import ctypes
import linecache
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from types import FrameType

from greenlet import getcurrent, greenlet

from dsource import keras_compat
from dsource.cli.guard import exits
from dsource.cli.guard.protection import Guard
from dsource.patches import Function
from dsource.usercode import frames_from, library_of
from dsource.usercode import kept_alive as _kept_alive

# Interrupts whatever the main thread waits for, and is otherwise ignored. Windows has no such signal.
WAKE_UP: int | None = getattr(signal, "SIGURG", None)
_PARKING_SECONDS = 10.0
_never_left = contextlib.ExitStack()


class Run(abc.ABC):
    def __init__(self, function: Callable[[], object], guard: Guard) -> None:
        self.has_halted = threading.Event()
        self.must_halt = False
        self.on_wake_up: Callable[[], None] = lambda: None
        self.on_interrupt: Callable[[], None] = self.suspend
        self._function, self._guard = function, guard
        self._pid, self._command = os.getpid(), threading.current_thread()

    @staticmethod
    def of(function: Callable[[], object], guard: Guard) -> "Run":
        return (_OnThread if guard.cell else _InGreenlet)(function, guard)

    def until_done_or_suspended(self) -> object:
        """Return what the function returns, or None once it is suspended."""
        _prepare(self._guard)
        messages = sys.stderr
        try:
            return self._run()
        finally:
            _kept_alive.append(sys.stderr)  # Collecting the script's own stream would close any that it wraps.
            sys.stderr = messages

    @abc.abstractmethod
    def suspend(self) -> None:
        """Stop the function where it is. This returns only on dsource's own threads."""

    @abc.abstractmethod
    def _run(self) -> object: ...

    def _call(self) -> object:
        try:
            return self._function()
        finally:
            if os.getpid() != self._pid:
                exits.end_forked_child(sys.exception())

    def _let_others_import(self) -> None:
        """Other threads would wait forever to import a module that is suspended half way."""
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_code.co_name == "<module>" and frame.f_globals.get("__spec__"):
                frame.f_globals["__spec__"]._initializing = False


class _InGreenlet(Run):
    """On the command's own thread, since a script may need to be on the main one."""

    def _run(self) -> object:
        self._greenlet = greenlet(self._call_and_halt)
        self._greenlet.gr_context = contextvars.copy_context()
        with contextlib.ExitStack() as stack:
            if WAKE_UP and self._command is threading.main_thread():
                stack.callback(signal.signal, WAKE_UP, signal.signal(WAKE_UP, lambda *_: self._halt_if_asked()))
            result = self._greenlet.switch()
        if self.has_halted.is_set():
            _silence_signal_handlers(self._guard)
            _leave_traced_functions(self._greenlet.gr_frame)
        return result

    def suspend(self) -> None:
        self.must_halt = True
        if threading.current_thread() is self._command:
            self._halt_if_asked()
            return
        if WAKE_UP and self._command.ident:
            signal.pthread_kill(self._command.ident, WAKE_UP)
        if not threading.current_thread().name.startswith("dsource"):
            threading.Event().wait()

    def _call_and_halt(self) -> object:
        try:
            return self._call()
        finally:
            self._halt_if_asked()

    def _halt_if_asked(self) -> None:
        self.on_wake_up()
        if self.must_halt and getcurrent() is self._greenlet:
            _kept_alive.append(self._greenlet)
            self._let_others_import()
            self.has_halted.set()
            assert self._greenlet.parent is not None
            self._greenlet.parent.switch()


class _OnThread(Run):
    """In a kernel, whose own thread must stay unguarded and free to be interrupted."""

    def _run(self) -> object:
        self._outcome: Future[object] = Future()
        self._is_released = threading.Event()
        self._is_unwinding = False
        adopt_settings = keras_compat.settings_of_this_thread() if sys.modules.get("keras") else lambda: None

        def call() -> None:
            try:
                adopt_settings()
                self._outcome.set_result(self._call())
            except BaseException as error:
                self._outcome.set_exception(error)
            self.has_halted.set()

        self._thread = threading.Thread(target=contextvars.copy_context().run, args=[call], name="cell", daemon=True)
        self._thread.start()
        self._guard.patches.callback(self._leave_with_blocks)
        try:
            while not self.must_halt and not self.has_halted.wait(0.1):
                pass
        except KeyboardInterrupt:
            self.on_interrupt()
            self._wait_until_halted()
            raise
        if self.must_halt:
            self._wait_until_halted()
            return None
        return self._outcome.result()

    def suspend(self) -> None:
        self.must_halt = True
        thread = threading.current_thread()
        if thread is self._command or thread.name.startswith("dsource") or self._is_unwinding:
            return
        self._let_others_import()
        self.has_halted.set()
        (self._is_released if thread is self._thread else threading.Event()).wait()
        raise SystemExit

    def _wait_until_halted(self) -> None:
        """A cell that comes to no loop in time gets an exception, so that it does not go on unguarded."""
        if not self.has_halted.wait(_PARKING_SECONDS):
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(self._thread.ident or 0), ctypes.py_object(SystemExit)
            )
            self.has_halted.set()

    def _leave_with_blocks(self) -> None:
        """Unwind the cell, so that the kernel does not stay inside its lock.

        It stays suspended if that would run a `finally` of the user's, or if anything could catch it and go on.
        """
        stack = traceback.walk_stack(frame) if (frame := sys._current_frames().get(self._thread.ident or 0)) else ()
        if not any(_intercepts_unwinding(frame.f_code.co_filename, line) for frame, line in stack):
            self._is_unwinding = True
            self._is_released.set()
            self._thread.join(_PARKING_SECONDS if self.has_halted.is_set() else 0)


def _prepare(guard: Guard) -> None:
    """Once for each command: arrange to put back what the user's code changes about the process."""
    if guard.handled_signals is not None:
        return
    patches, handled, pid = guard.patches, set[int](), os.getpid()
    guard.handled_signals, command = handled, threading.current_thread()

    def set_handler(original: Function, signalnum: int, handler: object) -> object:
        """Ignore the user's handlers for the signals that end the command, since they are there to save."""
        if os.getpid() != pid or signalnum == WAKE_UP or (guard.cell and threading.current_thread() is command):
            return original(signalnum, handler)
        if guard.cell or signalnum in exits.ENDING_SIGNALS:
            return signal.getsignal(signalnum)
        earlier = original(signalnum, handler)
        if callable(handler) and signalnum not in (*handled, getattr(signal, "SIGCHLD", None)):
            handled.add(signalnum)
            patches.callback(original, signalnum, earlier or signal.SIG_DFL)
            if signalnum == getattr(signal, "SIGALRM", None) and not callable(earlier):
                patches.callback(signal.alarm, 0)
        return earlier

    patches.callback(os.chdir, guard.folder)
    patches.set(sys, "argv", sys.argv)
    patches.set(sys, "stdout", sys.stdout)
    patches.set(sys, "path", list(sys.path))
    patches.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
    patches.wrap("signal:signal", set_handler)


def _silence_signal_handlers(guard: Guard) -> None:
    """Make the script's other handlers do nothing. By default an alarm that it has set would end the process."""
    if threading.current_thread() is threading.main_thread():
        for number in guard.handled_signals or ():
            signal.signal(number, lambda *_: None)


def _intercepts_unwinding(file: str, line: int) -> bool:
    if library_of(file) in ("dsource", "python"):
        return False
    try:
        nodes = list(ast.walk(ast.parse("".join(linecache.getlines(file)))))
    except SyntaxError:
        return True
    for node in nodes:
        if isinstance(node, ast.Try | ast.TryStar) and node.lineno <= line <= (node.end_lineno or line):
            catches_all = any(not item.type or "BaseException" in ast.unparse(item.type) for item in node.handlers)
            if catches_all or (node.finalbody and library_of(file) is None):
                return True
    return not nodes[1:] and library_of(file) is None  # Code without a source may do either.


def _leave_traced_functions(suspended: FrameType | None) -> None:
    """Make this thread run eagerly again. A step may have been stopped inside `tf.function` or `jax.jit`."""
    tensorflow, jax = sys.modules.get("tensorflow"), sys.modules.get("jax")
    if tensorflow and hasattr(tensorflow, "inside_function") and tensorflow.inside_function():
        from tensorflow.python.eager import context
        from tensorflow.python.framework import ops

        # `tf.init_scope` would leave the function's graph the default one, which may forbid new variables.
        ops._default_graph_stack.stack.clear()
        del context.context().context_switches.stack[1:]
        _never_left.enter_context(context.eager_mode())
    if jax and any(library_of(frame.f_code.co_filename) == "jax" for frame in frames_from(suspended)):
        _never_left.enter_context(jax.core.eval_context())
