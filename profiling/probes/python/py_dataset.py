"""The probe for a Keras PyDataset, and for the flows of `ImageDataGenerator`."""

import sys
import time
from collections.abc import Iterator, Sequence

from dsource.nest import Element
from dsource.pipeline.python.py_dataset import PyDatasetLoader
from dsource.pipeline.python.stage import PythonStage
from dsource.profiling.probes.base import Pause
from dsource.profiling.probes.python.advice import SAVE_SMALLER, Slowness, wanted_workers
from dsource.profiling.probes.python.probe import PythonProbe

# For each argument of ImageDataGenerator that warps an image, the layer that does the same.
_LAYERS = {
    "rotation_range": "RandomRotation",
    "width_shift_range": "RandomTranslation",
    "height_shift_range": "RandomTranslation",
    "shear_range": "RandomShear",
    "brightness_range": "RandomBrightness",
}


class PyDatasetProbe(PythonProbe):
    loader: PyDatasetLoader
    in_the_loader = "in the PyDataset's __getitem__, with workers"

    def count_examples(self, observed: int | None) -> int | None:
        if self.loader.is_flow:
            return self.loader.data.n
        return super().count_examples(observed)

    def time_epoch_end(self) -> float:
        start = time.perf_counter()
        self.loader.copy().original.on_epoch_end()
        return time.perf_counter() - start

    def blame_epoch_start(self, pause: float) -> Pause:
        # An epoch may be too long to have been sampled to its end, where its hook runs.
        def turn_of_an_epoch() -> Iterator[Element]:
            batches = self.loader.copy()
            batches.original.on_epoch_end()
            for batch in batches:
                yield batch
                return

        return self.blame_pause(*self.record_first_batch(turn_of_an_epoch()))

    def parallel_advice(self, slow: Slowness) -> list[str]:
        data = self.loader.data
        if slow.stage.kind == "workers":
            return []
        count = wanted_workers(slow.cause, data.workers)
        settings: dict[str, object] = {}
        if count > data.workers:
            settings["workers"] = count
        if slow.cause == "gil" and count > 1 and not data.use_multiprocessing:
            settings["use_multiprocessing"] = True
        if count > data.max_queue_size:
            settings["max_queue_size"] = 2 * count
        if not settings:
            return []
        return [self._how_to_set(settings)]

    def cheaper_advice(self, slow: Slowness) -> list[str]:
        if slow.stage.kind == "workers":
            return ["Handing batches over costs the most. Return uint8 or smaller arrays, and cast them in the model."]
        if not self.loader.is_flow or slow.source:
            return super().cheaper_advice(slow)
        if slow.stage.name == "ImageDataGenerator":
            return [self._layers_instead()]
        if slow.stage.name == "flow":
            return ["Give fit the arrays themselves, and augment with keras.layers in the model."]
        return [SAVE_SMALLER, "Use keras.utils.image_dataset_from_directory, which decodes on all cores."]

    def ahead_advice(self) -> str:
        data = self.loader.data
        if data.workers <= 1 and not data.use_multiprocessing:
            return self._how_to_set({"workers": 2})
        return self._how_to_set({"max_queue_size": 4 * data.max_queue_size})

    def start_advice(self, stage: PythonStage | None) -> str:
        if stage is not None:
            return (
                "This runs between epochs, while training waits. Do it once in __init__, and have on_epoch_end "
                "shuffle only indices: `self.order = np.random.permutation(count)`."
            )
        if self.loader.data.use_multiprocessing:
            return f"Keras starts the processes anew each epoch. {self._how_to_set({'use_multiprocessing': False})}"
        return "Keras starts and stops reading in each epoch. Make an epoch longer, with more batches in __len__."

    def padding_advice(self, stage: PythonStage, lengths: Sequence[int]) -> str:
        advice = super().padding_advice(stage, lengths)
        if "tensorflow" in sys.modules:
            advice += " Give batches 0 and 1 different lengths: on TensorFlow, fit otherwise expects theirs in all."
        return advice

    def _how_to_set(self, settings: dict[str, object]) -> str:
        if self.loader.is_flow:
            assignments = "; ".join(f"flow.{name} = {value}" for name, value in settings.items())
            return f"Set `{assignments}` on what {self.root.trunk()[0].name} returns."
        keywords = ", ".join(f"{name}={value}" for name, value in settings.items())
        return f"Pass {keywords} to PyDataset's constructor, in super().__init__(...)."

    def _layers_instead(self) -> str:
        maker = self.loader.data.image_data_generator
        used = {name: layer for name, layer in _LAYERS.items() if _is_set(getattr(maker, name, None))}
        if list(getattr(maker, "zoom_range", [1, 1])) != [1, 1]:
            used["zoom_range"] = "RandomZoom"
        if not used:
            return "Do ImageDataGenerator's work in the model, with keras.layers such as Rescaling and RandomFlip."
        layers = ", ".join(f"keras.layers.{layer}" for layer in dict.fromkeys(used.values()))
        return f"Remove {', '.join(used)} from ImageDataGenerator, and do that on whole batches with {layers}."


def _is_set(value: object) -> bool:
    return hasattr(value, "__len__") or bool(value)
