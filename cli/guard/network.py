"""Who may use the network once training has begun: loaders, and the ranks of one job among themselves."""

import contextlib
import inspect
import json
import os
import socket
import sys
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

import psutil

from dsource.cli.guard import linux
from dsource.cli.guard.scratch import Scratch
from dsource.interpreter import collector_paused
from dsource.launchers import job_member
from dsource.patches import Function, Patches
from dsource.usercode import Line, frames_from, is_data_library, library_of, user_frames, user_line

# A tracker opens its run before the first step, when the network is still open.
_DISABLED_TRACKERS = {
    "WANDB_MODE": "disabled",
    "COMET_MODE": "DISABLED",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
# What a script passes to these would override the variables.
_FORCED_ARGUMENTS: dict[str, dict[str, object]] = {
    "wandb:init": {"mode": "disabled"},
    "swanlab:init": {"mode": "disabled"},
    "neptune:init_run": {"mode": "debug"},
    "comet_ml:start": {"online": False},
}
_STARTING = (
    "threading:Thread.start",
    "multiprocessing.process:BaseProcess.start",
    "subprocess:Popen.__init__",
    "os:system",
)
_READING_METHODS = ("__getitem__", "__getitems__", "__next__", "__iter__")
_SAVING = tuple(map(os.path.normpath, ("tensorflow/python/checkpoint/", "tensorflow/python/saved_model/save")))
_DISTRIBUTED = tuple(map(os.path.normpath, ("torch/distributed/", "jax/_src/distributed", "python/distribute/")))


@dataclass(frozen=True)
class Attempt:
    """A use of the network that was refused."""

    address: str
    line: Line | None  # None if it came from another program
    program: str = ""

    def __str__(self) -> str:
        who = f"A program that your code started ({self.program})" if self.program else "Your code"
        return f"{who} tried to reach {self.address} after training had begun, and dsource refused it"


class Network:
    """The guarded process's side: it knows the stacks, and so whether a thread is loading data.

    Attributes:
        is_making_batch: Says for a stack of the thread that trains whether it makes a batch, and None for any other.
        may_have_saved: Says whether the script could have a model to send by now.
        on_refusal: Is told of each refusal before the caller learns of it.
    """

    def __init__(self, scratch: Scratch) -> None:
        self.refused: list[Attempt] = []
        self.reported = 0  # how many of them a report names
        self.is_making_batch: Callable[[int, FrameType], bool | None] = lambda thread, frame: None
        self.on_refusal: Callable[[Attempt], None] = lambda attempt: None
        self.may_have_saved: Callable[[], bool] = lambda: False
        self._scratch = scratch
        self._native_loaders: set[int] = set()
        self._not_loading: set[int] = set()  # threads of a pool, while they do a task that no loader gave them

    def install(self, patches: Patches) -> None:
        for name, value in _DISABLED_TRACKERS.items():
            patches.set_variable(name, value)
        for reference, arguments in _FORCED_ARGUMENTS.items():
            patches.wrap(reference, lambda call, *args, _forced=arguments, **kwargs: call(*args, **kwargs | _forced))
        self._keep_mlflow_local(patches)
        for reference in _STARTING:
            patches.wrap(reference, self._start)
        patches.wrap("concurrent.futures.thread:ThreadPoolExecutor.submit", self._submit)
        if self._scratch.lines("level") != ["python"]:
            patches.wrap("ssl:SSLSocket.send", _send_noticeably)

    def answer_questions(self, channel: socket.socket) -> None:
        """Tell the referee whether each attempt is allowed, until the channel closes."""
        with contextlib.suppress(OSError):
            while question := channel.recv(256):
                number, thread, host, port = json.loads(question)
                channel.send(json.dumps([number, self.allows(thread, host, port)]).encode())

    def watch_from_python(self, patches: Patches, spared: Collection[threading.Thread]) -> None:
        """Judge the attempts of Python's sockets, where no referee stops them."""

        def guarded(name: str) -> Function:
            def call(connection: socket.socket, *args: object) -> object:
                if connection.family in (socket.AF_INET, socket.AF_INET6) and threading.current_thread() not in spared:
                    self._check_in_place(
                        args[-1] if name.startswith(("connect", "sendto")) else connection.getpeername()
                    )
                return getattr(socket.SocketType, name)(connection, *args)

            return call

        for name in ("connect", "connect_ex", "sendto", "send", "sendall"):
            patches.set(socket.socket, name, guarded(name))

    @collector_paused()
    def allows(self, native_id: int, host: str, port: int) -> bool:
        frames = sys._current_frames()
        idents = {thread.native_id: thread.ident for thread in threading.enumerate()}
        idents[os.getpid()] = threading.main_thread().ident  # After a fork, Python still gives it the parent's id.
        is_ours = native_id in idents or Path(f"/proc/self/task/{native_id}").exists()
        ident = idents.get(native_id) or 0
        frame = frames.get(ident)
        if _is_rank(host, port, frame, is_native=is_ours and frame is None):
            return True
        if frame and self._is_loading(ident, frame):
            return True
        if frame and ident not in self._not_loading and self._serves_loader(frame, frames):
            return True
        if is_ours and frame is None and self._native_thread_loads(native_id, frames):
            return True
        attempt = Attempt(f"{host}:{port}", user_line(frame), "" if is_ours else _name_of(native_id))
        self.refused.append(attempt)
        self.on_refusal(attempt)
        return False

    def _check_in_place(self, address: object) -> None:
        assert isinstance(address, tuple)
        if not self._scratch.knows("training"):
            self._scratch.tell_moment("connected")
        elif not linux.has_mark() and not self.allows(threading.get_native_id(), *address[:2]):
            raise PermissionError(str(self.refused[-1]))

    def _is_loading(self, thread: int, frame: FrameType) -> bool:
        known = self.is_making_batch(thread, frame)
        if known is not None:
            return known
        return any(map(_reads_data, frames_from(frame)))

    def _serves_loader(self, frame: FrameType, frames: dict[int, FrameType]) -> bool:
        """Return whether it is a library's own thread, and a loader is inside that library now, as with fsspec."""
        if next(user_frames(frame), None):
            return False
        libraries = _libraries(frame)
        return any(libraries & _libraries(other) and self._is_loading(key, other) for key, other in frames.items())

    def _native_thread_loads(self, native_id: int, frames: dict[int, FrameType]) -> bool:
        """TensorFlow's threads read for its pipelines. Any other library's count as loading while a loader waits.

        A background loader is always at work, so once there may be a model to send, only its known threads count.
        """
        name = _name_of(native_id)
        if name.startswith("tf_"):  # Its pool for operations also writes checkpoints.
            return name.startswith("tf_data") or not any(map(_saves_with_tensorflow, frames.values()))
        if native_id in self._native_loaders:
            return True
        if self.may_have_saved():
            return any(self.is_making_batch(thread, frame) for thread, frame in frames.items())
        if any(self._is_loading(thread, frame) for thread, frame in frames.items()):
            self._native_loaders.add(native_id)
        return native_id in self._native_loaders

    def _submit(self, original: Any, task: Function, /, *args: object, **kwargs: object) -> object:
        """A pool's threads count as loaders if one started them. A task from the rest of the script does not."""
        is_ours = original.__self__._thread_name_prefix.startswith("dsource")
        is_training = self._scratch.knows("training")
        if is_ours or not is_training or self.is_making_batch(threading.get_ident(), sys._getframe()) is not False:
            return original(task, *args, **kwargs)

        def unmarked() -> object:
            self._not_loading.add(threading.get_ident())
            try:
                with linux.marked(False):
                    return task(*args, **kwargs)
            finally:
                self._not_loading.discard(threading.get_ident())

        return original(unmarked)

    def _start(self, original: Function, /, *args: object, **kwargs: object) -> object:
        """Whatever a loader starts is a loader too."""
        if not self._is_loading(threading.get_ident(), sys._getframe()):
            return original(*args, **kwargs)
        with linux.marked(True):
            return original(*args, **kwargs)

    def _keep_mlflow_local(self, patches: Patches) -> None:
        """MLflow has no disabled mode, so its runs go to the scratch folder."""
        store = f"sqlite:///{self._scratch.temporary / 'mlflow.db'}"

        def pin(module: ModuleType) -> None:
            patches.set(module, "get_tracking_uri", lambda: store)
            patches.set(module, "_resolve_tracking_uri", lambda tracking_uri=None: store)

        patches.set_variable("MLFLOW_TRACKING_URI", store)
        patches.when_imported("mlflow.tracking._tracking_service.utils", pin)


def _send_noticeably(original: Function, /, *args: object, **kwargs: object) -> object:
    """OpenSSL sends with `write`, which is too common to stop. So an empty `send` asks first."""
    with contextlib.suppress(BlockingIOError, TimeoutError):
        socket.socket.send(original.__self__, b"")  # type: ignore[attr-defined]
    return original(*args, **kwargs)


def _reads_data(frame: FrameType) -> bool:
    code = frame.f_code
    if library_of(code.co_filename) is not None:
        return is_data_library(code.co_filename)
    is_generator = bool(code.co_flags & inspect.CO_GENERATOR) and code.co_name != "<genexpr>"
    is_context_manager = frame.f_back is not None and frame.f_back.f_code.co_name in ("__enter__", "__exit__")
    return code.co_name in _READING_METHODS or (is_generator and not is_context_manager)


def _saves_with_tensorflow(frame: FrameType) -> bool:
    return any(part in each.f_code.co_filename for each in frames_from(frame) for part in _SAVING)


def _is_rank(host: str, port: int, frame: FrameType | None, *, is_native: bool) -> bool:
    """Return whether it leads to another rank of the job: by the launcher's variables, or by who is calling."""
    cluster = json.loads(os.environ.get("TF_CONFIG") or "{}").get("cluster", {})
    peers = [peer for group in cluster.values() for peer in group]
    peers.append(f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}")
    for peer in peers:
        name, _, number = peer.rpartition(":")
        with contextlib.suppress(OSError):
            if number == str(port) and host in {entry[4][0] for entry in socket.getaddrinfo(name, port)}:
                return True
    # Collectives choose their own ports. They are made in the framework's own package, or on its native threads.
    if frame is not None:
        return any(part in frame.f_code.co_filename for part in _DISTRIBUTED)
    return is_native and (bool(cluster) or job_member() is not None)


def _libraries(frame: FrameType) -> set[str | None]:
    return {library_of(each.f_code.co_filename) for each in frames_from(frame)} - {None, "python", "dsource", "wrapt"}


def _name_of(native_id: int) -> str:
    try:
        return psutil.Process(native_id).name()
    except psutil.Error:
        return "ended"
