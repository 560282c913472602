"""A Keras PyDataset as a pipeline. The flows of `ImageDataGenerator` are PyDatasets too."""

import copy
import math
from typing import TYPE_CHECKING

from dsource.elements import is_a
from dsource.pipeline.python.batches import Batches, PyDatasetBatches
from dsource.pipeline.python.loader import PythonLoader
from dsource.pipeline.python.stage import PythonFunction, PythonStage, code_of, is_library_object, methods_of, site_of
from dsource.pipeline.sites import CallSite

if TYPE_CHECKING:
    from keras.utils import PyDataset

_FLOWS = {
    "DirectoryIterator": "flow_from_directory",
    "DataFrameIterator": "flow_from_dataframe",
    "NumpyArrayIterator": "flow",
}
_AUGMENTING = ("get_random_transform", "apply_transform", "standardize")


class PyDatasetLoader(PythonLoader):
    """The user's own class is read as it is: a shallow copy would share half of what its epoch hooks change."""

    original: PyDatasetBatches

    @property
    def data(self) -> "PyDataset":
        return self.original.original

    @property
    def is_flow(self) -> bool:
        return is_a(self.data, "keras", *_FLOWS) and is_library_object(self.data)

    def _read_graph(self) -> PythonStage:
        data = self.data
        length = self.original.num_batches
        function = PythonFunction.of(data, "__getitem__")
        name, functions = "PyDataset", [function]
        if self.is_flow:
            name, functions = _FLOWS.get(function.name, name), []
        site = site_of(data, name)
        if function.defined_at:  # It says more than the call that makes the object.
            site = CallSite(*function.defined_at, called=name, library="keras")
        stage = PythonStage(
            kind="PyDataset",
            name=name,
            dataset=self.original,
            functions=tuple(functions),
            code=code_of(*methods_of(data, "__getitem__", "on_epoch_begin", "on_epoch_end")),
            stated_length=math.inf if length is None else length,  # None is how Keras marks an endless one.
            site=site,
        )
        if self.is_flow and data.image_data_generator is not None:
            stage = self._augmenting(stage)
        processes = data.workers * bool(data.use_multiprocessing)
        if data.workers <= 1 and not processes:
            return stage
        return PythonStage(
            kind="workers",
            name="workers",
            dataset=self.original,
            inputs=(stage,),
            threads=1 if processes else data.workers,
            processes=processes,
            site=site_of(data, name, stage.line),
        )

    def _augmenting(self, flow: PythonStage) -> PythonStage:
        maker = self.data.image_data_generator
        functions = []
        if getattr(maker, "preprocessing_function", None):
            functions.append(PythonFunction.of(maker.preprocessing_function))
        return PythonStage(
            kind="map",
            name="ImageDataGenerator",
            dataset=self.original,
            inputs=(flow,),
            functions=tuple(functions),
            code=code_of(*methods_of(maker, *_AUGMENTING)),
            site=site_of(maker, "ImageDataGenerator", flow.line),
        )

    def _copy(self) -> Batches:
        if not self.is_flow:
            return self.original
        flow = copy.copy(self.data)  # It keeps its order and its count of batches in attributes that it replaces.
        if flow.save_to_dir:
            flow.save_to_dir = str(self.workspace.folder)
        return PyDatasetBatches(flow, shuffle=self.original.shuffle)
