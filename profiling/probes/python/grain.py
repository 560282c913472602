"""The probe for Grain's data sets and DataLoader."""

from collections.abc import Sequence

from dsource.machine import usable_cores
from dsource.pipeline.grain.loader import GrainLoader
from dsource.pipeline.python.stage import PythonStage
from dsource.profiling.probes.python.advice import Slowness, how_to_pad, wanted_workers
from dsource.profiling.probes.python.probe import PythonProbe
from dsource.usercode import Line

_READ_BUFFER = 500  # Grain's default


class GrainProbe(PythonProbe):
    loader: GrainLoader
    in_the_loader = "in a Grain map, ahead of the workers"

    def parallel_advice(self, slow: Slowness) -> list[str]:
        if slow.stage.kind == "workers" or slow.cause == "overhead":
            return []
        reader = next((later for later in self.root.downstream(slow.stage) if later.name == "to_iter_dataset"), None)
        if slow.cause == "io" and reader:
            return [self._set_threads(reader, max(32, 4 * reader.threads))]
        ideas, present = [], self.processes_of(slow.stage)
        is_after_reader = any(earlier.name == "to_iter_dataset" for earlier in slow.stage.inputs)
        if slow.cause != "gil" and is_after_reader and slow.stage.kind == "map" and not self.loader.is_data_loader:
            ideas.append(f"Move this {slow.stage.name} before .to_iter_dataset(), where the reading threads share it.")
        elif slow.cause == "cpu" and reader and not present and reader.threads < usable_cores():
            ideas.append(self._set_threads(reader, usable_cores()))
        count = wanted_workers(slow.cause, present)
        is_on_all_cores = slow.cause == "cpu" and reader is not None and not present
        if count > max(present, 1) and not is_on_all_cores:
            ideas.append(self._set_processes(count, present))
        return ideas

    def cheaper_advice(self, slow: Slowness) -> list[str]:
        stage = slow.stage
        reader = next((each for each in self.root.walk() if each.name == "to_iter_dataset"), None)
        is_handling = slow.cause == "overhead" or (not slow.source and slow.library_function.startswith("grain."))
        if stage.processes:
            return ["Handing elements over from the workers costs the most. Batch before it, and keep images as uint8."]
        if reader and reader.threads > 1 and slow.cause != "io" and (stage is reader or is_handling):
            return [f"Threads only slow data that is in memory. {self._set_threads(reader, 0)}"]
        if stage is reader or is_handling:
            return ["Grain handles each element alone. Make each element of the source a whole batch."]
        return super().cheaper_advice(slow)

    def ahead_advice(self) -> str:
        if self.loader.is_data_loader and not self.root.processes:
            return self._set_processes(1, 0)
        if self.root.processes:
            size = 4 * getattr(self.root.dataset, "_buffer_size", 1)
            if self.loader.is_data_loader:
                return f"Pass worker_buffer_size={size} to grain.DataLoader."
            return f"Pass per_worker_buffer_size={size} to the grain.MultiprocessingOptions of mp_prefetch."
        if self.root.kind == "workers":
            return "Raise the prefetch_buffer_size of the last stage."
        return "End it with `ds = grain.experimental.ThreadPrefetchIterDataset(ds, prefetch_buffer_size=4)`."

    def start_advice(self, stage: PythonStage | None) -> str:
        why = "Each iter() starts the workers and fills the buffers anew."
        if any(each.kind == "repeat" for each in self.root.walk()):
            return f"{why} Call iter() once, and read all epochs through that iterator."
        if self.loader.is_data_loader:
            return f"{why} Pass num_epochs=None to the IndexSampler or grain.load, and read all epochs from one iter()."
        return f"{why} Add .repeat() before the data is batched or prefetched, and read all epochs from one iter()."

    def shaping_line(self, stage: PythonStage) -> Line | None:
        if self.loader.is_data_loader or not stage.inputs:
            return super().shaping_line(stage)
        return stage.line

    def padding_advice(self, stage: PythonStage, lengths: Sequence[int]) -> str:
        if any(later.traits.batches for later in self.root.downstream(stage)):
            return f"Leave the examples unpadded. {how_to_pad('a batch_fn given to the batching', lengths)}"
        return super().padding_advice(stage, lengths)

    def _set_threads(self, reader: PythonStage, count: int) -> str:
        options = f"grain.ReadOptions(num_threads={count}, prefetch_buffer_size={count and max(_READ_BUFFER, count)})"
        if self.loader.is_data_loader:
            return f"Pass read_options={options} to grain.DataLoader or grain.load."
        if reader.arguments.get("is_implicit"):
            return f"End it with `.to_iter_dataset({options})`."
        return f"Pass {options} to to_iter_dataset."

    def _set_processes(self, count: int, present: int) -> str:
        if self.loader.is_data_loader:
            return f"Pass worker_count={count} to grain.DataLoader or grain.load."
        options = f"grain.MultiprocessingOptions(num_workers={count})"
        if present:
            return f"Pass {options} to mp_prefetch."
        convert = ".to_iter_dataset()" * bool(self.root.arguments.get("is_implicit"))
        return f"End it with `{convert}.mp_prefetch({options})`."
