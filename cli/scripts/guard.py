"""Running the user's code until it starts to train, and holding back what it saves from then on."""

import ast
import contextlib
import contextvars
import dataclasses
import functools
import linecache
import os
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import psutil
from greenlet import getcurrent, greenlet

from dsource.cli import exits
from dsource.cli.scripts import children
from dsource.cli.scripts.mirror import Mirror
from dsource.cli.scripts.routes import divert_writes, gather_temporary_files
from dsource.cli.scripts.stops import Stop, watch_for_training
from dsource.patches import Function, Patches
from dsource.usercode import library_of

if TYPE_CHECKING:
    from dsource.cli.scripts.loops import LoopFinder

_guards: list["Guard"] = []
# Code is suspended for good, never unwound. An exception would run its `finally: model.save(...)` over a trained
# model, and leave the `with` blocks that keep its data open. A greenlet is unwound when it is collected.
_suspended: list[greenlet] = []
_never_left = contextlib.ExitStack()


@dataclasses.dataclass
class KernelCell:
    """A cell under `%%dsource`. Its process is the user's, and lives on after the command."""

    run: Callable[[], object]
    result: object = None


@contextlib.contextmanager
def guarding(cell: KernelCell | None = None) -> Iterator["Guard"]:
    """Give the guard that `current_guard` returns inside the block, and undo all its patches afterwards."""
    guard = Guard(cell)
    _guards.append(guard)
    try:
        gather_temporary_files(guard.patches, exits.scratch_folder())
        yield guard
    finally:
        _guards.remove(guard)
        guard.patches.close()


def current_guard() -> "Guard":
    return _guards[-1]


def is_guarding() -> bool:
    return bool(_guards)


class Guard:
    """One command's watch over the user's code. It changes nothing until the first `run`.

    Writes are held back for good once any code has started to train. A command that only looks also holds them back
    whenever `run` is not running, which covers the code that it calls while it reads the data.

    In a kernel, the open files, the child processes and the threads of earlier cells are left to go on as they are.
    """

    def __init__(self, cell: KernelCell | None = None) -> None:
        self.cell = cell
        self.patches = Patches()
        self.folder = Path.cwd()  # Where the command was typed.
        self.outputs = _library_caches()  # What dsource itself may write.
        self.argv: list[str] | None = None  # The target's.
        self.only_looks = True
        self.may_prepare = True  # Whether what the code writes before it trains reaches the disk.
        self._mirror: Mirror | None = None
        self._is_running = self._has_stopped = False
        self._pid = os.getpid()
        self._handled_signals: set[int] = set()
        self._earlier_children: list[psutil.Process] = []

    def run(self, function: Callable[[], object], finder: "LoopFinder | None" = None) -> object:
        """Return what `function` returns or, if it starts to train, the `Stop` at which it now stays.

        A `finder` lets the first step of a loop go ahead, with its writes held back.
        """
        if self._is_running or os.getpid() != self._pid:
            return function()
        mirror = self._mirror or self._start()
        if not self.may_prepare:
            mirror.hold()
        elif not self._has_stopped:
            mirror.lift()
        messages = sys.stderr
        self._is_running = True
        try:
            with contextlib.closing(Patches()) as traps:
                run = _Run(function, mirror, traps)
                outcome = run.until_training(finder, functools.partial(self._hold, mirror))
            if isinstance(outcome, Stop):
                self._has_stopped = True
                self._silence_signal_handlers()
                if self.cell and outcome.problem:
                    run.leave_with_blocks()
                elif self.cell:
                    self.patches.callback(run.leave_with_blocks)
                if outcome.problem:
                    _leave_traced_functions()
            return outcome
        finally:
            self._is_running = False
            if self._has_stopped or self.only_looks:
                self._hold(mirror)
            # Keep the script's own stream alive, since collecting it would close any stream that it wraps.
            self.patches.callback(id, sys.stderr)
            sys.stderr = messages

    def finish(self) -> list[str]:
        """Hold back all further writes, and return the files that the user's code was kept from changing."""
        if self._mirror is None:
            return []
        self._mirror.hold()
        if not self.cell:
            self._mirror.divert_open_files(flush=True)
        return self._mirror.changed_files()

    def _start(self) -> Mirror:
        patches = self.patches
        folder = patches.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        self._mirror = mirror = Mirror(Path(folder), self.outputs)
        self._earlier_children = psutil.Process().children(recursive=True)
        if self.cell:
            # A dummy stands for one of TensorFlow's threads, which run the pipeline's Python.
            threads = {thread for thread in threading.enumerate() if not isinstance(thread, threading._DummyThread)}
            mirror.spared_threads = threads - {threading.current_thread()}
        patches.callback(os.chdir, self.folder)
        patches.set(sys, "argv", sys.argv)
        patches.set(sys, "stdout", sys.stdout)
        patches.set(sys, "path", list(sys.path))
        patches.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
        patches.wrap("signal:signal", self._set_signal_handler)
        children.guard_children(patches, mirror)
        divert_writes(patches, mirror)
        return mirror

    def _hold(self, mirror: Mirror) -> None:
        mirror.hold()
        if not self.cell:
            children.pause_other_programs(self.patches, mirror, self._earlier_children)
            mirror.divert_open_files(flush=True)

    def _set_signal_handler(self, original: Function, signalnum: int, handler: object) -> object:
        """Ignore the user's handlers for the signals that end the command, since they are there to save."""
        if os.getpid() == self._pid and signalnum in exits.ENDING_SIGNALS:
            return signal.getsignal(signalnum)
        earlier = original(signalnum, handler)
        if self._is_running and callable(handler) and signalnum not in (children.WAKE_UP, *self._handled_signals):
            self._handled_signals.add(signalnum)
            self.patches.callback(original, signalnum, earlier or signal.SIG_DFL)
            if signalnum == getattr(signal, "SIGALRM", None) and not callable(earlier):
                self.patches.callback(signal.alarm, 0)
        return earlier

    def _silence_signal_handlers(self) -> None:
        """Make the script's other handlers do nothing. By default an alarm that it has set would end the process."""
        if threading.current_thread() is threading.main_thread():
            for number in self._handled_signals:
                signal.signal(number, lambda *_: None)


class _Run:
    """One function running in a greenlet, which switches back to dsource when any of its threads or children trains."""

    def __init__(self, function: Callable[[], object], mirror: Mirror, traps: Patches) -> None:
        self._function, self._mirror, self._traps = function, mirror, traps
        self._greenlet = greenlet(self._call)
        self._greenlet.gr_context = contextvars.copy_context()
        self._pid, self._thread = os.getpid(), threading.current_thread()
        self._other_threads = set(threading.enumerate()) - {self._thread}
        self._stop: Stop | None = None

    def until_training(self, finder: "LoopFinder | None", hold: Callable[[], None]) -> object:
        if children.WAKE_UP and self._thread is threading.main_thread():
            earlier = signal.signal(children.WAKE_UP, lambda *_: self._suspend_if_stopped())
            self._traps.callback(signal.signal, children.WAKE_UP, earlier)
        if finder:
            self._function = functools.partial(finder.run, self._function, self._on_stop, hold)
            watch_for_training(self._traps, finder.on_stop, finder.on_gradient)
        else:
            watch_for_training(self._traps, self._on_stop)
        return self._greenlet.switch()

    def leave_with_blocks(self) -> None:
        """Unwind the suspended code, so that a kernel does not stay inside its `with strategy.scope()` or its lock.

        It stays suspended if that would run a `finally` of the user's, or if anything could catch it and go on.
        """
        stack = traceback.walk_stack(self._greenlet.gr_frame)
        if not any(_intercepts_unwinding(frame.f_code.co_filename, line) for frame, line in stack):
            self._stop = None
            _suspended.remove(self._greenlet)
            self._greenlet.throw()

    def _call(self) -> object:
        try:
            return self._function()
        finally:
            if os.getpid() != self._pid:
                exits.end_forked_child(sys.exception())
            self._suspend_if_stopped()

    def _on_stop(self, stop: Stop) -> None:
        if os.getpid() != self._pid:
            children.report_stop(self._mirror, self._pid, stop)
        if threading.current_thread() in self._other_threads:
            return
        self._stop = self._stop or stop
        self._mirror.hold()
        if threading.current_thread() is self._thread:
            self._suspend()
            return  # Only a loop whose data was found is ever resumed.
        if children.WAKE_UP and self._thread.ident:
            signal.pthread_kill(self._thread.ident, children.WAKE_UP)
        threading.Event().wait()

    def _suspend_if_stopped(self) -> None:
        self._stop = self._stop or children.take_reported_stop(self._mirror)
        if self._stop is not None and getcurrent() is self._greenlet:
            self._suspend()

    def _suspend(self) -> None:
        _suspended.append(getcurrent())
        # Other threads would wait forever to import a module that is suspended half way.
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_code.co_name == "<module>" and frame.f_globals.get("__spec__"):
                frame.f_globals["__spec__"]._initializing = False
        assert self._greenlet.parent is not None
        self._greenlet.parent.switch(self._stop)


def _intercepts_unwinding(file: str, line: int) -> bool:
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


def _leave_traced_functions() -> None:
    """Make this thread run eagerly again. A step may have been stopped inside `tf.function` or `jax.jit`."""
    tensorflow, jax = sys.modules.get("tensorflow"), sys.modules.get("jax")
    if tensorflow and tensorflow.inside_function():
        from tensorflow.python.eager import context
        from tensorflow.python.framework import ops

        # `tf.init_scope` would leave the function's graph the default one, which may forbid new variables.
        ops._default_graph_stack.stack.clear()
        del context.context().context_switches.stack[1:]
        _never_left.enter_context(context.eager_mode())
    if jax and isinstance(jax.numpy.add(0, 0), jax.core.Tracer):
        _never_left.enter_context(jax.core.eval_context())


def _library_caches() -> list[Path]:
    """Return the folders in which dsource and the libraries that it calls keep files of their own."""
    home = Path.home()
    folders = [os.environ.get("XDG_CACHE_HOME") or home / ".cache", os.environ.get("KERAS_HOME") or home / ".keras"]
    folders += [os.environ.get("MPLCONFIGDIR") or home / ".config" / "matplotlib", home / ".matplotlib"]
    return [Path(folder).resolve() for folder in folders]
