"""Showing that a profile is under way, and what it knows so far."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from tqdm.auto import tqdm

from dsource.units import format_ms

_REFRESH = 0.5
# Where there is no terminal to draw a bar on, a run this long gets a line, and then one each time that it doubles.
_LONG_WAIT = 15.0


class Progress:
    """A bar whose clock keeps running through a long step. In a log it is a line now and then."""

    def __init__(self, bar: tqdm) -> None:
        self._bar = bar
        self._doing = ""
        self._known: dict[str, str] = {}

    def start(self, doing: str) -> None:
        self._doing = doing
        self._bar.set_description_str(doing)

    def advance(self) -> None:
        if not self._bar.disable:
            self._bar.update(self._bar.n < self._bar.total - 1)

    def know(self, **values: float) -> None:
        """Show the `stall` fraction, or other times in seconds, beside the bar."""
        for name, value in values.items():
            self._known[name] = format_ms(value * 1000)
            if name == "stall":
                self._known[name] = f"about {value:.0%}"
        self._bar.set_postfix_str(self._so_far())

    def _so_far(self) -> str:
        return ", ".join(f"{name} {value}" for name, value in self._known.items())

    def _tick(self, done: threading.Event) -> None:
        start, next_line = time.monotonic(), _LONG_WAIT
        while not done.wait(_REFRESH):
            elapsed = time.monotonic() - start
            self._bar.refresh()
            if self._bar.disable and elapsed >= next_line:
                next_line *= 2
                print(f"{self._doing}, after {elapsed:.0f} s. So far: {self._so_far() or 'no batch'}.", file=sys.stderr)


@contextlib.contextmanager
def showing_progress(updates: int, *, is_shown: bool) -> Iterator[Progress]:
    layout = "{desc:<26}{bar:12} {elapsed}{postfix}"
    with tqdm(total=updates, bar_format=layout, leave=False, disable=None if is_shown else True) as bar:
        progress, done = Progress(bar), threading.Event()
        ticker = threading.Thread(target=progress._tick, args=[done], name="dsource-progress", daemon=True)
        if is_shown:
            ticker.start()
        try:
            yield progress
        finally:
            done.set()
            if is_shown:
                ticker.join()
