"""Dummy batches that match the real ones."""

from typing import Any

from dsource.dummy import dummy_like
from dsource.profiling.consumers.base import Consumer
from dsource.profiling.measure.survey import how_many_to_keep, shapes_of


class Dummies:
    """`on_host` and `on_device` hold the same batches. Where shapes vary, they follow the latest real steps."""

    def __init__(self, consumer: Consumer, batches: list[Any]) -> None:
        self._consumer = consumer
        self._limit = how_many_to_keep(batches[0])
        self._shapes_vary = len(set(map(shapes_of, batches))) > 1
        self._latest: list[Any] = []
        self._make(batches if self._shapes_vary else batches[:1])

    def observe(self, batch: Any) -> None:
        if self._shapes_vary and len(self._latest) < self._limit:
            self._latest.append(batch)

    def refresh(self) -> None:
        if self._latest:
            self._make(self._latest)
            self._latest = []

    def _make(self, batches: list[Any]) -> None:
        if self._consumer.backend:  # A wait looks at nothing.
            batches = [self._consumer.on_host(dummy_like(batch)) for batch in batches]
        self.on_host = batches
        self.on_device = list(map(self._consumer.place, batches))
