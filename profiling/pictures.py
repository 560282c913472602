"""Sample pictures for a report. They come after the measurements, which nothing here may cost the user."""

import base64
import tempfile
from pathlib import Path
from typing import Any

from dsource.explain import summary
from dsource.inputs import as_source
from dsource.profiling.reports.record import Picture
from dsource.profiling.watchdog import StalledError, supervised

_EXAMPLES = 8
_SECONDS = 20.0


def draw_examples(data: Any, mode: str, batch_size: int | None) -> Picture:
    def draw(_: object) -> bytes | None:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "examples.png")
            as_source(data).vis_inputs(mode, batch_size, count=_EXAMPLES, path=path)
            return path.read_bytes() if path.exists() else None

    try:
        png = supervised(draw, timeout=_SECONDS)
    except StalledError:
        return Picture(caption=f"No examples are shown: they were not ready within {_SECONDS:g} s.")
    except (Exception, SystemExit) as error:
        return Picture(caption=f"No examples are shown: drawing them failed. {summary(error)}")
    if png is None:
        return Picture(caption="No examples are shown: the source's own vis_input_data draws elsewhere.")
    return Picture(caption=f"The first {mode} examples, as the model sees them.", png=base64.b64encode(png).decode())
