"""The probe for PyTorch's DataLoader."""

from collections.abc import Sequence

from dsource.elements import is_a
from dsource.pipeline.python.stage import PythonStage
from dsource.pipeline.torch.loader import TorchLoader
from dsource.profiling.probes.python.advice import Slowness, wanted_workers
from dsource.profiling.probes.python.probe import SET_UP_ONCE, PythonProbe

_MUST_SHARD = (
    " Each worker runs the whole IterableDataset, so __iter__ must shard its data by the id and num_workers of "
    "torch.utils.data.get_worker_info(), or every example comes once for each worker."
)


class TorchProbe(PythonProbe):
    loader: TorchLoader
    in_the_loader = "in the Dataset's transform, under a DataLoader with num_workers"

    @property
    def _is_iterable(self) -> bool:
        return is_a(self.loader.data.dataset, "torch", "IterableDataset")

    def processes_of(self, stage: PythonStage) -> int:
        if stage.kind == "sampler":  # It runs in the main process.
            return 0
        return super().processes_of(stage)

    def parallel_advice(self, slow: Slowness) -> list[str]:
        present = self.loader.data.num_workers
        count = wanted_workers(slow.cause, present)
        # Sending tiny examples' batches between processes costs more than making them.
        if count <= max(present, 1) or slow.stage.kind in ("sampler", "workers") or slow.cause == "overhead":
            return []
        return [self._set_workers(count)]

    def cheaper_advice(self, slow: Slowness) -> list[str]:
        data, stage = self.loader.data, slow.stage
        if stage.kind == "workers":
            return [
                "Handing batches over from the workers costs the most. Pass num_workers=0 if the data is in memory.",
                "Return fewer and smaller tensors, such as uint8 images, or raise batch_size.",
            ]
        if stage.kind == "sampler":
            return ["The sampler runs in the main process. Draw all of an epoch's indices at once, in __iter__."]
        is_per_example = data.batch_size and not self._is_iterable
        if is_per_example and not slow.source and is_a(data.dataset, "torch", "TensorDataset"):
            batches = f"BatchSampler({type(data.sampler).__name__}(dataset), {data.batch_size}, {data.drop_last})"
            return [f"Index whole batches at once: `DataLoader(dataset, batch_size=None, sampler={batches})`."]
        if stage.name == "collate_fn" and not slow.source:
            if slow.library_function == "torch.collate_tensor_fn" and slow.cause != "overhead":
                return ["Stacking copies every example. Return smaller tensors, such as uint8, and cast on the device."]
            return ["Return each example as a few arrays or tensors, since lists and scalars collate slowly."]
        if is_per_example and slow.cause == "overhead" and not hasattr(data.dataset, "__getitems__"):
            return ["Give the Dataset a `__getitems__(self, indices)` that reads a whole batch's examples at once."]
        return super().cheaper_advice(slow)

    def ahead_advice(self) -> str:
        data = self.loader.data
        if not data.prefetch_factor:
            return self._set_workers(1)
        return f"Pass prefetch_factor={4 * data.prefetch_factor} to the DataLoader."

    def start_advice(self, stage: PythonStage | None) -> str:
        data = self.loader.data
        # Persistent workers still call the `__iter__` of the sampler and of an IterableDataset in each epoch.
        runs_anyway = stage is not None and (stage.kind == "sampler" or (self._is_iterable and stage.kind != "workers"))
        if data.num_workers and not data.persistent_workers and not runs_anyway:
            return "The workers start anew in each epoch. Pass persistent_workers=True to the DataLoader."
        if runs_anyway:
            return "This runs before each epoch's first batch. Do it once in __init__, and keep the result."
        if stage is not None:
            return SET_UP_ONCE
        return "Each epoch waits for its sampler and first batch. Make epochs longer, with a sampler's num_samples."

    def padding_advice(self, stage: PythonStage, lengths: Sequence[int]) -> str:
        if lengths or self.loader.data.batch_sampler is None:
            return super().padding_advice(stage, lengths)
        return (
            "Return the examples unpadded, and pad each batch to its own longest in the collate_fn: "
            "`torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True)`."
        )

    def _set_workers(self, count: int) -> str:
        keywords = f"num_workers={count}"
        if not self.loader.data.persistent_workers:
            keywords += ", persistent_workers=True"
        advice = f"Pass {keywords} to the DataLoader."
        if self._is_iterable:
            return advice + _MUST_SHARD
        return advice
