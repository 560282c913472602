"""For each frontend: timing its stages and lines, and advice in its library's terms.

`base` is the interface that `measure` sees, and `python` and `tfdata` implement it. `sampling` watches running Python
code, and `cpu` counts CPU time.
"""

from dsource.inputs import Inputs
from dsource.inputs.opening import frontend_for
from dsource.pipeline.grain.loader import GrainLoader
from dsource.pipeline.python.batches import Batches
from dsource.pipeline.python.loader import PythonLoader
from dsource.pipeline.python.py_dataset import PyDatasetLoader
from dsource.pipeline.torch.loader import TorchLoader
from dsource.profiling.probes.base import Blame, Probe
from dsource.profiling.probes.python.grain import GrainProbe
from dsource.profiling.probes.python.probe import PythonProbe
from dsource.profiling.probes.python.py_dataset import PyDatasetProbe
from dsource.profiling.probes.python.ready_made import ReadyMadeProbe
from dsource.profiling.probes.python.torch import TorchProbe

__all__ = ["Blame", "Probe", "probe_for"]

_PYTHON_PROBES: dict[type[PythonLoader], type[PythonProbe]] = {
    PythonLoader: PythonProbe,
    PyDatasetLoader: PyDatasetProbe,
    TorchLoader: TorchProbe,
    GrainLoader: GrainProbe,
}


def probe_for(inputs: Inputs) -> Probe:
    """Return the probe for the library that makes the data."""
    if isinstance(inputs.loader, PythonLoader):
        loader = inputs.loader
        if loader.ready_made_name:
            return ReadyMadeProbe(inputs, loader)
        return _PYTHON_PROBES[type(loader)](inputs, loader, _probe_for_wrapped(inputs, loader))
    from dsource.profiling.probes.tfdata.probe import TfProbe

    return TfProbe(inputs)


def _probe_for_wrapped(inputs: Inputs, outer: PythonLoader) -> PythonProbe | None:
    """Return a probe for the one PyTorch or Grain loader that a generator or an iterable of the user's holds."""
    wrapped = {id(value): value for value in outer.held if frontend_for(value) in (TorchLoader, GrainLoader)}
    if type(outer) is not PythonLoader or len(wrapped) != 1:
        return None
    (data,) = wrapped.values()
    frontend = frontend_for(data)
    return _PYTHON_PROBES[frontend](inputs, frontend(Batches(data), outer.workspace))
