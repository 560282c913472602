"""The one way in: `open_inputs` turns any data, from any entry point, into something that is safe to read.

`sources` says what counts as data and finds the source of a mode. `indexed` batches whatever is read by index, such
as `arrays`. `opening` hands out an `Inputs`, which has the pipeline's graph, harmless copies of it, and their reader.
"""

from dsource.inputs.indexed import checked_batch_size
from dsource.inputs.opening import Inputs, open_inputs
from dsource.inputs.sources import DEFAULT_BATCH_SIZE, Source, as_source, read_fit_arguments

__all__ = [
    "DEFAULT_BATCH_SIZE",
    "Inputs",
    "Source",
    "as_source",
    "checked_batch_size",
    "open_inputs",
    "read_fit_arguments",
]
