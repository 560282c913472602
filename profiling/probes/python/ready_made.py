"""The probe for NumPy batches that dsource or Keras makes: those of arrays, and of a ready-made source."""

from dsource.pipeline.python.stage import PythonStage
from dsource.pipeline.sites import ARRAYS
from dsource.profiling.probes.base import FOR_ARRAYS
from dsource.profiling.probes.python.advice import SAVE_SMALLER, Slowness, decodes_images
from dsource.profiling.probes.python.probe import PythonProbe
from dsource.usercode import Line


class ReadyMadeProbe(PythonProbe):
    def parallel_advice(self, slow: Slowness) -> list[str]:
        return []

    def cheaper_advice(self, slow: Slowness) -> list[str]:
        if slow.source:  # A subclass of the user's does the work.
            return super().cheaper_advice(slow)
        if self.root.name == ARRAYS:
            return list(FOR_ARRAYS)
        if slow.cause == "io":
            return [f"{self.root.name} waits for its files. Copy them to a local disk."]
        if decodes_images(slow):
            return [SAVE_SMALLER]
        return ["Raise batch_size, so that each read fetches more examples."]

    def shaping_line(self, stage: PythonStage) -> Line | None:
        return self._asked_at

    def padding_place(self, stage: PythonStage) -> str:
        return "a generator of your own over the unpadded sequences"
