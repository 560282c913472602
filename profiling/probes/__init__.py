"""For each frontend: timing its stages and lines, and advice in its library's terms.

`base` is the interface that `measure` sees, and `python` and `tfdata` implement it. `sampling` watches running Python
code, and `cpu` counts CPU time.
"""

from dsource.inputs import Inputs
from dsource.pipeline.python.loader import PythonLoader
from dsource.profiling.probes.base import Blame, Probe
from dsource.profiling.probes.python import PythonProbe

__all__ = ["Blame", "Probe", "probe_for"]


def probe_for(inputs: Inputs) -> Probe:
    """Return the probe for the library that makes the data."""
    if isinstance(inputs.loader, PythonLoader):
        return PythonProbe(inputs)
    from dsource.profiling.probes.tfdata.probe import TfProbe

    return TfProbe(inputs)
