"""Naming the stage at which a pipeline is stuck, or has failed."""

import re
import time
from types import FrameType

from tensorflow.python.ops import script_ops

from dsource.errors import DsourceError
from dsource.explain import quote_line, summary
from dsource.pipeline.tfdata.iterators import match_iterator
from dsource.pipeline.tfdata.stage import TfStage
from dsource.pipeline.tfdata.trace import record
from dsource.usercode import failing_line, frames_from, other_frames, user_line

_WATCH_SECONDS = 0.3
_CALLBACK_DISPATCH = script_ops.FuncRegistry.__call__.__code__


def diagnose_stall(root: TfStage) -> str:
    """Return which stage holds the pipeline up. Call it while some thread is waiting for an element."""
    if stage := _swallowing_stage(root):
        if stage.kind == "shuffle":
            return f"The `{stage.called}` stage is still filling its buffer.{stage.quoted_line()}"
        return f"The `{stage.called}` stage reads elements but passes none on.{stage.quoted_line()}"
    running = _running_callbacks()
    for stage in root.walk(inner=True):
        for function in stage.functions:
            for token in running.keys() & function.python_tokens:
                message = f"The `{stage.called}` stage is stuck.{stage.quoted_line()}"
                if line := user_line(running[token]):
                    message += f"\nIts Python code is at\n{quote_line(line.file, line.number)}"
                return message
    for frame in running.values():  # A callback of a dataset that is not in the graph.
        if line := user_line(frame):
            return f"The pipeline's Python code is stuck at\n{quote_line(line.file, line.number)}"
    if stage := _first_that_may_block(root):
        return f"No Python code is running, so the `{stage.called}` stage is probably waiting.{stage.quoted_line()}"
    return ""


def pipeline_error(root: TfStage, error: BaseException) -> DsourceError:
    """Return the error in short, with the user's line that raised it, or else the one that added the stage."""
    text = str(error)
    stage = None
    if path := re.search(r"with iterator: (Iterator\S+):", text):
        stage = match_iterator(root, path[1]).stages[-1]
    line = failing_line(error)
    op = re.search(r"\{\{node (\S+)\}\}", text)
    if not line and op and stage and stage.function:
        line = stage.function.line_of(op[1])
    if not stage and "batch" in text:
        stage = next((each for each in root.walk() if each.kind.endswith("batch")), None)
    stage = stage or _first_that_may_block(root)

    message = f"The pipeline failed. {summary(error)}"
    if line:
        message += "\n" + quote_line(line.file, line.number)
    elif stage:
        message += stage.quoted_line()
    return DsourceError(message)


def _swallowing_stage(root: TfStage) -> TfStage | None:
    """Return the stage below the last one that is still producing."""
    try:
        with record() as trace:
            time.sleep(_WATCH_SECONDS)
    except DsourceError:  # The stall came while a trace was being taken.
        return None
    matches = [match_iterator(root, path) for path in trace.event_names() if path.startswith("Iterator::")]
    producing = [root.downstream(match.stages[0]) for match in matches if match.exact]
    for stage in min(producing, key=len, default=[]):
        if stage.kind != "map" and not stage.traits.is_transparent:
            return stage
    return None


def _running_callbacks() -> dict[str, FrameType]:
    """Return the innermost frame of each Python callback that is running now, by its token."""
    running = {}
    for innermost in other_frames().values():
        dispatch = next((frame for frame in frames_from(innermost) if frame.f_code is _CALLBACK_DISPATCH), None)
        if dispatch:
            running[dispatch.f_locals["token"]] = innermost
    return running


def _first_that_may_block(root: TfStage) -> TfStage | None:
    for stage in root.walk(inner=True):
        if stage.function and not stage.inner:
            if stage.effects.reads_files:
                return stage
        elif stage.kind == "sleep" or (not stage.inputs and stage.traits.may_wait):
            return stage
    return None
