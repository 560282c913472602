"""Asking a service whether it is whole, since TensorFlow's client waits forever for a server that has gone."""

import re
import threading
from collections.abc import Callable

import grpc
from google.protobuf import empty_pb2, unknown_fields

from dsource.errors import DsourceError

SHORT_EPOCH = "The service lost part of an epoch, as happens when a worker restarts. Run again."

_LIST_WORKERS = "/tensorflow.data.DispatcherService/GetWorkers"
_LIST_TASKS = "/tensorflow.data.WorkerService/GetWorkerTasks"
_POLL_SECONDS = 0.25
_CALL_SECONDS = 1.0
# Failed calls in a row before a server counts as lost. A dead one refuses at once. One that is silent may be busy
# with a large data set, so it gets about a minute in the middle of a run.
_REFUSALS = 3
_SILENCES_AT_START = 5
_SILENCES = 60
_POLLS_BEFORE_STUCK = 20


class Service:
    """A running service that has workers, and all of them answer.

    Attributes:
        workers: The workers' addresses at the start.
        trouble: What has gone wrong since then, once `watch` has been called.

    TensorFlow retries forever, and cannot be cancelled, if the dispatcher is lost just as an epoch starts. So
    `on_stuck(trouble)` is called from another thread if the dispatcher is lost and `close` does not soon follow.
    """

    def __init__(self, address: str, on_stuck: Callable[[str], None]) -> None:
        self._on_stuck = on_stuck
        self._has_dispatcher = True
        self.address = checked_address(address)
        self.trouble: str | None = None
        self._channels: dict[str, grpc.Channel] = {}
        self._closed = threading.Event()
        self._watcher: threading.Thread | None = None
        try:
            self.workers = self._whole_at_start()
        except BaseException:
            self.close()
            raise

    def watch(self, alarm: Callable[[str], None]) -> None:
        """Call `alarm(trouble)` from another thread when the dispatcher or a worker is lost."""

        def run() -> None:
            while not self._closed.wait(_POLL_SECONDS):
                trouble = self._find_trouble()
                if trouble and not self._closed.is_set():
                    self.trouble = trouble
                    alarm(trouble)
                    waits = (self._closed.wait(_POLL_SECONDS) for _ in range(_POLLS_BEFORE_STUCK))
                    if not self._has_dispatcher and not any(waits):
                        self._on_stuck(trouble)
                    return

        self._watcher = threading.Thread(target=run, name="dsource-service-health", daemon=True)
        self._watcher.start()

    def cause_of(self, error: Exception) -> str | None:
        """Return the plain reason for an error that came through TensorFlow, if the service is to blame."""
        if not self.trouble and SHORT_EPOCH in str(error):
            return SHORT_EPOCH
        return self.trouble

    def close(self) -> None:
        self._closed.set()
        if self._watcher:
            self._watcher.join()
        for channel in self._channels.values():
            channel.close()

    def _whole_at_start(self) -> list[str]:
        workers = self._list_workers(_SILENCES_AT_START)
        if workers is None:
            raise DsourceError(
                f"No tf.data service dispatcher answers at {self.address}. Check the address and that the dispatcher "
                "is running, or use --workers N to start one here."
            )
        if not workers:
            raise DsourceError(
                f"The dispatcher at {self.address} has no workers. Start some with this address as their "
                "dispatcher_address, or use --workers N."
            )
        if lost := self._first_lost(workers, _SILENCES_AT_START):
            raise DsourceError(
                f"The dispatcher at {self.address} lists the worker {lost}, which does not answer, so no epoch would "
                "end. Give each worker a worker_address that this machine can reach. If it has gone, start it at "
                "that address again, or restart the dispatcher."
            )
        return workers

    def _find_trouble(self) -> str | None:
        workers = self._list_workers(_SILENCES)
        if workers is None:
            self._has_dispatcher = False
            return f"The dispatcher at {self.address} stopped answering, so the epoch cannot be finished. Run again."
        if lost := self._first_lost(workers, _SILENCES):
            return (
                f"The worker at {lost} stopped answering, so its examples would be missing from the epoch. It may "
                "have been killed or have run out of memory. Run again, with fewer workers if memory is short."
            )
        return None

    def _list_workers(self, silences: int) -> list[str] | None:
        reply = self._call(self.address, _LIST_WORKERS, silences)
        if reply is None:
            return None
        return [address.decode() for worker in _first_field(reply) for address in _first_field(worker)]

    def _first_lost(self, workers: list[str], silences: int) -> str | None:
        return next((worker for worker in workers if self._call(worker, _LIST_TASKS, silences) is None), None)

    def _call(self, address: str, method: str, silences: int) -> bytes | None:
        # Counting attempts, not reading a clock, so that a suspended process does not wake up to a timeout.
        refusals = _REFUSALS
        while refusals and silences and not self._closed.is_set():
            if address not in self._channels:
                self._channels[address] = grpc.insecure_channel(address)
            try:
                return self._channels[address].unary_unary(method)(b"", timeout=_CALL_SECONDS)
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                    silences -= 1
                    continue
            refusals -= 1
            # A new channel tries again at once, where this one would back off.
            self._channels.pop(address).close()
            self._closed.wait(_POLL_SECONDS)
        return None


def checked_address(address: str) -> str:
    """Return HOST:PORT, from that or from the `grpc://HOST:PORT` that TensorFlow prints."""
    match = re.fullmatch(r"(?:grpc://)?((?:[\w.-]+|\[[\w:.%]+\]):(\d{1,5}))/?", address.strip())
    if not match or not 0 < int(match[2]) < 2**16:
        raise DsourceError(f"{address!r} is not a dispatcher's address. Give HOST:PORT or grpc://HOST:PORT.")
    return match[1]


def _first_field(message: bytes) -> list[bytes]:
    """Return the values of field 1. TensorFlow ships no Python classes for the service's messages."""
    return [f.data for f in unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message)) if f.field_number == 1]
