"""TensorFlow's traces: recording one, reading its events, and writing it for Perfetto."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import tensorflow as tf
from tensorflow.tsl.profiler.protobuf import xplane_pb2

from dsource.errors import DsourceError
from dsource.files import write_text

# These mark instants inside TensorFlow, say nothing about a pipeline, and are half of all events.
_BOOKKEEPING = ("ThreadpoolListener::", "MemoryAllocation", "MemoryDeallocation")


class Event(NamedTuple):
    """Times are in picoseconds."""

    start: int
    end: int
    name: str
    raw: xplane_pb2.XEvent


@dataclass
class Thread:
    """One timeline. An event comes before those inside it."""

    process: str
    name: str
    events: list[Event]
    labels: dict[int, str]

    def details(self, raw_event: xplane_pb2.XEvent) -> dict[str, object]:
        found = {}
        for stat in raw_event.stats:
            kind = stat.WhichOneof("value")
            if kind == "ref_value":
                found[self.labels[stat.metadata_id]] = self.labels.get(stat.ref_value)
            elif kind not in (None, "bytes_value"):
                found[self.labels[stat.metadata_id]] = getattr(stat, kind)
        return dict(found)


@dataclass
class Trace:
    """Filled when the `record` block ends."""

    planes: list[xplane_pb2.XPlane] = field(default_factory=list)

    def event_count(self) -> int:
        return sum(len(line.events) for plane in self.planes for line in plane.lines)

    def event_names(self) -> set[str]:
        """Return the names that occur, without going through the events, of which there may be millions."""
        return {metadata.name for plane in self.planes for metadata in plane.event_metadata.values()}

    def threads(self) -> Iterator[Thread]:
        for plane in self.planes:
            labels = {key: value.name for key, value in plane.stat_metadata.items()}
            names = {key: value.name for key, value in plane.event_metadata.items()}
            names = {key: name for key, name in names.items() if not name.startswith(_BOOKKEEPING)}
            for line in plane.lines:
                origin = line.timestamp_ns * 1000
                events = []
                for raw in line.events:
                    if name := names.get(raw.metadata_id):
                        start = origin + raw.offset_ps
                        events.append(Event(start, start + raw.duration_ps, name, raw))
                events.sort(key=lambda event: (event.start, -event.end))
                if events:
                    yield Thread(plane.name, (line.display_name or line.name).partition("/")[0], events, labels)

    def write_chrome(self, path: str | os.PathLike[str]) -> None:
        """Write the Trace Event format, which Perfetto and chrome://tracing open."""
        threads = list(self.threads())
        origin = min((thread.events[0].start for thread in threads), default=0)
        processes: dict[str, int] = {}
        rows: list[dict[str, object]] = []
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
