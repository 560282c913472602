"""Raw TensorFlow traces: record one, read its events, or write it for Perfetto."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dsource.errors import DsourceError
from dsource.files import write_text

# These mark instants inside TensorFlow, say nothing about a pipeline, and are half of all events.
_BOOKKEEPING = ("ThreadpoolListener::", "MemoryAllocation", "MemoryDeallocation")


@dataclass
class Thread:
    """One timeline. `events` are (start, end, name, raw event) in picoseconds, outer events first."""

    process: str
    name: str
    events: list[tuple[int, int, str, Any]]
    _labels: dict[int, str]

    def details(self, raw_event: Any) -> dict[str, Any]:
        found = {}
        for stat in raw_event.stats:
            kind = stat.WhichOneof("value")
            if kind not in (None, "bytes_value"):
                value = getattr(stat, kind)
                found[self._labels[stat.metadata_id]] = self._labels.get(value) if kind == "ref_value" else value
        return found


@dataclass
class Trace:
    """Filled when the `record` block ends."""

    planes: list[Any] = field(default_factory=list)

    def event_count(self) -> int:
        return sum(len(line.events) for plane in self.planes for line in plane.lines)

    def threads(self) -> Iterator[Thread]:
        for plane in self.planes:
            labels = {key: value.name for key, value in plane.stat_metadata.items()}
            names = {
                key: value.name
                for key, value in plane.event_metadata.items()
                if not value.name.startswith(_BOOKKEEPING)
            }
            for line in plane.lines:
                origin = line.timestamp_ns * 1000
                events = [
                    (start := origin + event.offset_ps, start + event.duration_ps, name, event)
                    for event in line.events
                    if (name := names.get(event.metadata_id))
                ]
                events.sort(key=lambda event: (event[0], -event[1]))
                if events:
                    yield Thread(plane.name, (line.display_name or line.name).partition("/")[0], events, labels)

    def write_chrome(self, path: str | os.PathLike[str]) -> None:
        """Write the Trace Event format, which Perfetto and chrome://tracing open."""
        threads = list(self.threads())
        origin = min((thread.events[0][0] for thread in threads), default=0)
        processes: dict[str, int] = {}
        rows: list[dict[str, Any]] = []
        for number, thread in enumerate(threads, 1):
            where = {"pid": processes.setdefault(thread.process, len(processes) + 1), "tid": number}
            rows.append({"ph": "M", "name": "process_name", "args": {"name": thread.process}, **where})
            rows.append({"ph": "M", "name": "thread_name", "args": {"name": thread.name}, **where})
            for start, end, name, raw in thread.events:
                details = {key: str(value) for key, value in thread.details(raw).items() if key[0] != "_"}
                times = {"ts": (start - origin) / 1e6, "dur": (end - start) / 1e6}
                rows.append({"ph": "X", "name": name, "args": details, **times, **where})
        write_text(path, json.dumps({"displayTimeUnit": "ms", "traceEvents": rows}))


@contextlib.contextmanager
def record(*, devices: bool = False) -> Iterator[Trace]:
    """Trace tf.data and op events on every thread. `devices` adds GPU kernels, where CUPTI is allowed."""
    import tensorflow as tf
    from tensorflow.tsl.profiler.protobuf import xplane_pb2

    profiler = tf.profiler.experimental
    options = profiler.ProfilerOptions(host_tracer_level=2, python_tracer_level=0, device_tracer_level=int(devices))
    trace = Trace()
    with tempfile.TemporaryDirectory() as folder:
        try:
            profiler.start(folder, options)
        except tf.errors.AlreadyExistsError:
            raise DsourceError("TensorFlow's profiler is already running. Stop it, then try again.") from None
        try:
            yield trace
        finally:
            profiler.stop()
        for file in Path(folder).rglob("*.xplane.pb"):
            trace.planes += xplane_pb2.XSpace.FromString(file.read_bytes()).planes
