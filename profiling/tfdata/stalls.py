"""Naming the stage at which a pipeline is stuck, or has failed."""

import re
import time

from dsource.errors import DsourceError
from dsource.explain import quote_line, summary
from dsource.profiling.python_probe import user_line
from dsource.profiling.tfdata.callbacks import running_callbacks
from dsource.profiling.tfdata.causes import READING_OPS
from dsource.profiling.tfdata.iterators import match_iterator
from dsource.profiling.tfdata.stage import Stage
from dsource.trace import record
from dsource.usercode import failing_line

_WATCH_SECONDS = 0.3
_IN_MEMORY = {"from_tensor_slices", "from_tensors", "range", "random"}


def diagnose_stall(root: Stage) -> str:
    """Call it while some thread is waiting for the pipeline."""
    if stage := _swallowing_stage(root):
        doing = "is still filling its buffer" if stage.kind == "shuffle" else "reads elements but passes none on"
        return f"The {_name(stage)} stage {doing}.{_quoted(stage)}"
    running = running_callbacks()
    for stage in root.walk(inner=True):
        for token in running.keys() & set(stage.function.python_tokens if stage.function else ()):
            line = user_line(running[token])
            inside = f"\nIts Python code is at\n{quote_line(*line[:2])}" if line else ""
            return f"The {_name(stage)} stage is stuck.{_quoted(stage)}{inside}"
    if suspect := next(filter(_may_block, root.walk(inner=True)), None):
        return f"No Python code is running, so the {_name(suspect)} stage is probably waiting.{_quoted(suspect)}"
    return ""


def pipeline_error(root: Stage | None, error: BaseException) -> DsourceError:
    """The error in short, with the user's line behind it: the one that raised it, or the one that added the stage."""
    path = re.search(r"with iterator: (Iterator\S+):", str(error))
    stage = match_iterator(root, path[1]).stages[-1] if root and path else None
    node = re.search(r"\{\{node (\S+)\}\}", str(error))
    line = failing_line(error) or (stage and stage.function and node and stage.function.line_of(node[1]))
    if root and not stage and not line:
        stage = next((each for each in root.walk() if each.kind.endswith("batch") and "batch" in str(error)), None)
        stage = stage or next(filter(_may_block, root.walk(inner=True)), None)
    where = f"\n{quote_line(*line)}" if line else _quoted(stage) if stage else ""
    return DsourceError(f"The pipeline failed. {summary(error)}{where}")


def _swallowing_stage(root: Stage) -> Stage | None:
    """The stage below the last one that is still producing."""
    try:
        with record() as trace:
            time.sleep(_WATCH_SECONDS)
    except DsourceError:  # The stall came while a trace was being taken.
        return None
    paths = {name for thread in trace.threads() for _, _, name, _ in thread.events if name.startswith("Iterator::")}
    producing = [root.path_to(match.stages[0]) for path in paths if (match := match_iterator(root, path)).exact]
    downstream = min(producing, key=len, default=[])[:-1]
    return next(
        (stage for stage in reversed(downstream) if stage.kind not in ("map", "prefetch", "with_options")), None
    )


def _may_block(stage: Stage) -> bool:
    if stage.function and not stage.inner:
        return bool(stage.function.op_types & READING_OPS)
    return stage.kind == "sleep" or (not stage.inputs and stage.kind not in _IN_MEMORY)


def _name(stage: Stage) -> str:
    return f"`{stage.site.called if stage.site else stage.kind}`"


def _quoted(stage: Stage) -> str:
    return f"\n{quote_line(stage.site.file, stage.site.line)}" if stage.site else ""
