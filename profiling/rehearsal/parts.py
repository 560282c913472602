"""Which part of the run a sampled stack belongs to, and which of the user's lines."""

import enum
import functools
import os
import re
from dataclasses import dataclass
from types import CodeType
from typing import NamedTuple

from dsource.explain import source_line
from dsource.profiling.rehearsal.record import Block, Loop, Sample
from dsource.profiling.rehearsal.roles import Roles
from dsource.profiling.rehearsal.syntax import Position, Sources
from dsource.profiling.reports.profile import AccountPart
from dsource.usercode import Line, is_data_library, is_users_file, library_of


class Kind(enum.Flag):
    """What a frame is, by its file and its name."""

    NONE = 0
    USERS = enum.auto()
    CALLBACK = enum.auto()
    COMPILING = enum.auto()
    DATA = enum.auto()
    FORWARD = enum.auto()  # calls a model
    LEARNING = enum.auto()  # takes a gradient, updates weights, or exchanges with other ranks
    COMPILED = enum.auto()  # calls a compiled function
    WAITING = enum.auto()  # for a device's queue
    KERAS_CALL = enum.auto()  # fit, evaluate or predict
    PROGRESS = enum.auto()
    JOINING = enum.auto()  # waits for a thread or a queue to finish


# Each pattern is matched against `file:qualified name`.
_PATTERNS = {
    Kind.COMPILING: (
        r"torch/_dynamo/convert_frame|torch/_inductor/compile_fx|torch/_dynamo/backends/registry|"
        r"tensorflow/python/framework/func_graph.py:func_graph_from_py_func|:Function\._initialize|"
        r"jax/_src/compiler.py|jax/_src/interpreters/mlir.py|:trace_to_jaxpr|:MeshComputation\.compile|"
        r"keras/src/trainers/trainer.py:Trainer\._symbolic_build"
    ),
    Kind.FORWARD: (
        r"torch/nn/modules/module.py:Module\._(wrapped_)?call_impl|torch/nn/functional|keras/src/losses/|"
        r"jax/_src/interpreters/ad\.py|:value_and_grad\.|torch/distributions/|tensorflow_probability/|"
        r"keras/src/layers/layer.py:Layer\.__call|flax/linen/module.py:Module\.apply|:\w*Trainer\.(test|predict)_on_batch"
    ),
    Kind.LEARNING: (
        r"torch/autograd/|torch/optim/|torch/amp/|torch/nn/utils/clip_grad|torch/nn/parallel/|:Module\.zero_grad|"
        r"accelerate/(optimizer|scheduler)|:Accelerator\.(backward|clip_grad)|keras/src/optimizers/|"
        r"tensorflow/python/eager/backprop|:\w*Trainer\.train_(on_batch|step)|optax/|"
        r"jax/_src/interpreters/ad\.py|:value_and_grad\.|torch/distributed/distributed_c10d|/multihost_utils"
    ),
    Kind.COMPILED: r"tensorflow/python/eager/polymorphic_function/|keras/src/backend/\w+/trainer.py:.*_(step|function)",
    Kind.WAITING: (
        r"jax/_src/array.py|:(block_until_ready|device_get)$|rehearsal/queued_work|cuda/.*:synchronize|"
        r":_EagerTensorBase\._numpy$"
    ),
    Kind.KERAS_CALL: r"keras/src/backend/\w+/trainer.py:\w*Trainer\.(fit|evaluate|predict)$",
    Kind.JOINING: r"/(threading|queue|pool).py:(Thread|Queue|Pool)\.join$",
    Kind.PROGRESS: r"/tqdm/.*:tqdm\.(update|refresh|close)",
}
_HOOK = re.compile(
    r"on_(train|validation|test|predict|epoch|batch|step|substep|log|save|evaluate|fit|before|after|pre|opt)"
)
_HOOK_FILES = re.compile(r"callback|integration|handlers")
_DISPATCHERS = ("CallbackList", "CallbackHandler", "_CallbackConnector")
_LOGGERS = re.compile(r"lightning\w*/(\w+/)?loggers/")
_FRAMEWORKS = {"torch", "tensorflow", "keras", "jax", "jaxlib", "flax", "optax", "equinox", "wrapt", "dsource"}
_HOUSEKEEPING = re.compile(r"gc\.collect|empty_cache|time\.sleep|print\(")
_NO_GRADIENTS = "no_grad|inference_mode"


class Place(NamedTuple):
    part: AccountPart
    line: Line | None
    name: str = ""  # of a callback, or of the library's function that the line calls
    caller: Line | None = None  # the line of the loop itself that has led there
    loader_line: Line | None = None  # at which an evaluation waits for its data


@dataclass(frozen=True)
class Setting:
    """What the record knows about the time that a sample fell in."""

    loop: Loop | None = None  # the innermost one that trains
    block: Block | None = None  # the innermost one inside that loop
    fixed: Place | None = None  # as for a loop that evaluates
    is_start_up: bool = False
    is_fetch: bool = False


class Parts:
    def __init__(self, sources: Sources, roles: Roles) -> None:
        self._sources, self._roles = sources, roles
        self._kinds: dict[int, tuple[CodeType, Kind]] = {}
        self._made_at = functools.cache(sources.line_that_calls)

    def kind_of(self, code: CodeType) -> Kind:
        if id(code) not in self._kinds:
            self._kinds[id(code)] = code, _kind_of(code)
        return self._kinds[id(code)][1]

    def shows(self, sample: Sample, kind: Kind) -> bool:
        return any(self.kind_of(code) & kind for code in sample.codes)

    def place_of(self, sample: Sample, setting: Setting) -> Place:
        place, loop = self._place_of_stack(sample, setting), setting.loop
        if not (sample.is_device_busy and loop and loop.steps) or setting.fixed:
            return place
        # While the device works through its queue, a line costs nothing, or only waits for it, as `.to(device)` does.
        if place.part in ("input", "loop", "callback") and not self.shows(sample, Kind.FORWARD):
            return Place("step", loop.line)
        return place

    def _place_of_stack(self, sample: Sample, setting: Setting) -> Place:
        stack = _Stack(sample, [self.kind_of(code) for code in sample.codes], self._sources)
        if setting.is_start_up:
            return Place("start-up", stack.line)
        callback = stack.first(Kind.CALLBACK)
        if callback is not None and not stack.has(Kind.DATA, end=callback):
            name = sample.codes[callback].co_qualname.partition(".")[0]
            return Place("callback", stack.line_within(callback) or self._made_at(name) or stack.line, name)
        if stack.has(Kind.COMPILING) and not stack.has(Kind.DATA):
            return Place("compile", stack.line_before(Kind.COMPILING))
        if setting.fixed and setting.fixed.part == "validation" and (setting.is_fetch or stack.has(Kind.DATA)):
            return setting.fixed._replace(loader_line=stack.line)
        if setting.fixed:
            return setting.fixed
        if setting.loop is None:
            return Place("other", stack.line)
        return self._in_training(stack, setting, setting.loop)

    def usual_place(self, setting: Setting) -> Place:
        """Return where time belongs in which no sample fell."""
        if setting.is_start_up:
            return Place("start-up", None)
        if setting.fixed or setting.loop is None:
            return setting.fixed or Place("other", None)
        if setting.is_fetch:
            return Place("input", setting.loop.line)
        return Place("step" if setting.loop.steps else "other", setting.loop.line)

    def _in_training(self, stack: "_Stack", setting: Setting, loop: Loop) -> Place:
        if stack.has(Kind.PROGRESS):
            return Place("loop" if loop.runner == "user" else "other", stack.line, "tqdm")
        is_small_call = loop.runner == "user" and stack.has(Kind.KERAS_CALL)
        if is_small_call and (stack.has(Kind.DATA) or not stack.has(Kind.FORWARD | Kind.LEARNING | Kind.COMPILED)):
            part: AccountPart = "loop" if loop.steps else "other"
            return Place(part, stack.line_before(Kind.KERAS_CALL), stack.called_at(Kind.KERAS_CALL))
        if setting.is_fetch or stack.has(Kind.DATA):
            return Place("input", stack.line, stack.library_function)
        anchor = stack.anchor
        if anchor is None or len(stack.users) < len(loop.lines):
            return Place("step" if loop.steps else "other", stack.line)
        position, tail = stack.position(anchor), stack.kinds_after(anchor)
        role = self._role(stack, anchor, loop)
        is_beside_steps = loop.runner == "user" and not loop.steps
        if setting.block and not setting.block.steps:
            is_beside_steps = True
        if role != "input" and tail & (Kind.FORWARD | Kind.COMPILED | Kind.WAITING) and not tail & Kind.LEARNING:
            is_measuring = role == "loop" and position.is_inside_with(_NO_GRADIENTS)
            is_model_at_work = bool(tail & (Kind.FORWARD | Kind.COMPILED)) or not setting.block
            if (is_beside_steps and is_model_at_work) or is_measuring:
                return Place("validation", stack.line_at_depth(len(loop.lines)))
        if tail & (Kind.FORWARD | Kind.LEARNING) or (role != "input" and tail & (Kind.COMPILED | Kind.WAITING)):
            return Place("step", position.line)
        if role == "step" and not loop.steps:
            return Place("loop" if loop.runner == "user" else "other", position.line, stack.library_function)
        if role == "step":
            return Place(role, position.line)
        return Place(role, position.line, stack.library_function, stack.line_at_depth(len(loop.lines)))

    def _role(self, stack: "_Stack", anchor: int, loop: Loop) -> AccountPart:
        """Start at the innermost function that leads to a step, and follow the calls from there to the anchor."""
        below_loop = [index for index in stack.users[max(0, len(loop.lines) - 1) :] if index <= anchor]
        if loop.runner != "user":
            below_loop = below_loop[1:]  # That one only called the trainer.
        below_loop = [index for index in below_loop if not stack.is_lambda(index)]  # It has no statements of its own.
        leading = [index for index in below_loop if self._roles.leads_to_step(stack.position(index))]
        role: AccountPart = "step"
        if leading:
            role = self._roles.role_at(stack.position(leading[-1]))
            below_loop = [index for index in below_loop if index > leading[-1]]
        elif loop.runner == "user":
            return "loop"
        is_aside = any(not self._roles.feeds_result(stack.position(index)) for index in below_loop)
        if role == "step" and is_aside and stack.is_outside_frameworks:
            return "loop"
        return role


class _Stack:
    """A sample, with what is asked of it again and again. Indexes count from the outermost frame."""

    def __init__(self, sample: Sample, kinds: list[Kind], sources: Sources) -> None:
        self._sample, self._kinds, self._sources = sample, kinds, sources
        self.users = [index for index, kind in enumerate(kinds) if kind & Kind.USERS]

    def position(self, index: int) -> Position:
        return self._sources.position(self._sample.codes[index], self._sample.offsets[index])

    def is_lambda(self, index: int) -> bool:
        return self._sample.codes[index].co_name == "<lambda>"

    def first(self, kind: Kind) -> int | None:
        return next((index for index, each in enumerate(self._kinds) if each & kind), None)

    def has(self, kind: Kind, end: int | None = None) -> bool:
        return any(each & kind for each in self._kinds[:end])

    def kinds_after(self, index: int) -> Kind:
        return functools.reduce(Kind.__or__, self._kinds[index + 1 :], Kind.NONE)

    @property
    def line(self) -> Line | None:
        return self.position(self.users[-1]).line if self.users else None

    def line_within(self, start: int) -> Line | None:
        return self.line if self.users and self.users[-1] >= start else None

    def line_before(self, kind: Kind) -> Line | None:
        before = [index for index in self.users if index < (self.first(kind) or 0)]
        return self.position(before[-1]).line if before else None

    def line_at_depth(self, depth: int) -> Line:
        return self.position(self.users[min(depth, len(self.users)) - 1]).line

    def called_at(self, kind: Kind) -> str:
        return f"keras.Model.{self._sample.codes[self.first(kind) or 0].co_name}"

    @property
    def anchor(self) -> int | None:
        """The innermost frame of the user's that is not itself part of a model."""
        model = self.first(Kind.FORWARD)
        outside = [index for index in self.users if model is None or index < model]
        return outside[-1] if outside else None

    @property
    def library_function(self) -> str:
        """The library's function that the user's innermost line has called, such as `pandas.read_csv`."""
        for code in self._sample.codes[self.users[-1] + 1 if self.users else 0 :]:
            library = library_of(code.co_filename)
            if library == "python":
                library = os.path.basename(code.co_filename).removesuffix(".py")  # noqa: PTH119
            if library not in ("dsource", "wrapt"):
                return f"{library}.{code.co_qualname}"
        return ""

    @property
    def is_outside_frameworks(self) -> bool:
        """Whether the user's innermost line does something other than compute with tensors."""
        if self.library_function:
            return self.library_function.partition(".")[0] not in _FRAMEWORKS or "serialization" in self._files
        return bool(self.line and _HOUSEKEEPING.search(source_line(*self.line) or ""))

    @property
    def _files(self) -> str:
        return " ".join(code.co_filename for code in self._sample.codes[self.users[-1] :])


def _kind_of(code: CodeType) -> Kind:
    file, owner = code.co_filename.replace(os.sep, "/"), code.co_qualname.partition(".")[0]
    is_users = is_users_file(code.co_filename)
    kind = Kind.USERS if is_users else Kind.NONE
    is_hook = _HOOK.match(code.co_name) and (is_users or _HOOK_FILES.search(file)) and owner not in _DISPATCHERS
    if (is_hook and "." in code.co_qualname) or _LOGGERS.search(file):
        kind |= Kind.CALLBACK
    if is_users:
        return kind
    if is_data_library(code.co_filename):
        kind |= Kind.DATA
    for each, pattern in _PATTERNS.items():
        if re.search(pattern, f"{file}:{code.co_qualname}"):
            kind |= each
    return kind
