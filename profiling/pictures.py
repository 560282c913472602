"""Sample pictures for a report. They come after the measurements, which nothing here may cost the user."""

import base64
import tempfile
import time
from pathlib import Path

from dsource.explain import summary
from dsource.inputs import open_inputs
from dsource.profiling.reports.record import Picture
from dsource.reading import OutOfTimeError
from dsource.vis.examples import show_inputs

_EXAMPLES = 8
_SECONDS = 20.0


def draw_examples(data: object, mode: str, batch_size: int | None) -> Picture:
    """Return a grid of the first examples, or only a caption that says why there is none."""
    try:
        with open_inputs(data, mode, batch_size) as inputs, tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "examples.png")
            inputs.run(lambda: show_inputs(inputs, count=_EXAMPLES, path=path), deadline=time.monotonic() + _SECONDS)
            if not path.exists():
                return Picture(caption="No examples are shown: the source's own vis_input_data draws elsewhere.")
            png = base64.b64encode(path.read_bytes()).decode()
    except OutOfTimeError:
        return Picture(caption=f"No examples are shown: they were not ready within {_SECONDS:g} s.")
    except (Exception, SystemExit) as error:
        return Picture(caption=f"No examples are shown: drawing them failed. {summary(error)}")
    return Picture(caption=f"The first {mode} examples, as the model sees them.", png=png)
