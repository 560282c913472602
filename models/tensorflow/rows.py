"""Proves, op by op, that a forward pass over a batch keeps its examples apart. No input is looked at.

Each tensor is shared by all examples (None), has `Rows` for each, holds `Sizes` that follow their number, or is a
`FRESH` seed. An op must have a rule here that says what it makes of those. Without one there is no proof, and each
example goes through the network alone. TensorFlow's gradients of these ops keep the same rows apart.
"""

import inspect
import math
import string
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.ops import get_gradient_function

from dsource.models.tensorflow.batches import Batch, leaves
from dsource.models.tensorflow.graphs import CUSTOM_GRADIENT, is_random, is_vouched, upstream, with_nested


class Unproved(Exception):
    """A pass is not known to be right. The message says why."""


class Rows(NamedTuple):
    """Along `axis`, each example has a run of entries. That pattern comes `repeats` times, as in a time-major fold."""

    axis: int
    repeats: int = 1


class Sizes(NamedTuple):
    """Whole numbers. Those with a 1 in `powers` are multiples of the batch's size, and the others ignore it."""

    powers: np.ndarray


FRESH = "a seed that is new in each step"
State: TypeAlias = Rows | Sizes | str | None
_Rule: TypeAlias = Callable[[tf.Operation, list[State]], State]
_RULES: dict[str, _Rule] = {}


def prove_apart(results: Sequence[tf.Tensor], batch: Batch) -> None:
    """Raise `Unproved` unless each row of the results is computed from that example of `batch.x` alone."""
    given: dict[int, State] = {id(tensor): Rows(0) for tensor in leaves(batch.x)}
    given |= {id(seeds): FRESH for seeds in leaves(batch.seeds)}
    for tensor, state in zip(results, _follow(results, given), strict=True):
        if not isinstance(state, Rows) or state != Rows(0):
            raise Unproved(f"{tensor.op.name} is not known to have a row for each example")


def _follow(results: Sequence[tf.Tensor], given: dict[int, State]) -> list[State]:
    states = dict(given)
    # An op is made after its inputs.
    for op in sorted(upstream(results), key=lambda op: op._id):
        inputs = [states.get(id(tensor)) for tensor in op.inputs]
        if any(state is not None for state in inputs):
            outputs = _outputs(op, inputs)
            states.update((id(tensor), state) for tensor, state in zip(op.outputs, outputs, strict=True))
        elif any("PyFunc" in inner.type for inner in with_nested([op])):
            raise Unproved(f"{op.name} calls Python")
    return [states.get(id(tensor)) for tensor in results]


def _outputs(op: tf.Operation, inputs: list[State]) -> Sequence[State]:
    if is_vouched(op):
        return [_vouched(op, inputs)] * len(op.outputs)
    if _has_users_gradient(op):
        raise Unproved(f"{op.name} has a gradient of its own, which must see one example at a time")
    if op.type == CUSTOM_GRADIENT:
        return inputs
    if op.type.endswith("PartitionedCall"):
        graph = op.graph._get_function(op.get_attr("f").name).graph
        return _follow(graph.outputs, {id(tensor): state for tensor, state in zip(graph.inputs, inputs, strict=True)})
    try:
        for tensor, state in zip(op.inputs, inputs, strict=True):
            _require(not isinstance(state, Rows) or _is_open(tensor, state.axis))
        if is_random(op) and not op.type.startswith("StatelessRandomGet"):
            return [_draw(op, inputs)]
        if all(state is None or state is FRESH for state in inputs):
            _require(not any(map(is_random, list(with_nested([op]))[1:])))
            return [FRESH] * len(op.outputs)
        _require(not any(state is FRESH for state in inputs))
        if op.type not in _MAKE_ROWS_FROM_SIZES and not any(isinstance(state, Rows) for state in inputs):
            return list(map(_as_sizes, _powers(op, inputs)))
        _require(op.type in _RULES and all(tensor.shape.rank is not None for tensor in op.outputs))
        _require(op.type in _MAKE_ROWS_FROM_SIZES or not any(isinstance(state, Sizes) for state in inputs))
        return [_RULES[op.type](op, inputs)] * len(op.outputs)
    except _NoRule:
        raise Unproved(f"{op.name} ({op.type}) is not known to keep examples apart") from None


class _NoRule(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _NoRule


def _rule(op_types: str) -> Callable[[_Rule], _Rule]:
    def register(function: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(op_types.split(), function))
        return function

    return register


def _is_open(tensor: tf.Tensor, axis: int) -> bool:
    return axis < (tensor.shape.rank or 0) and tensor.shape[axis] is None


def _constant(tensor: tf.Tensor) -> np.ndarray:
    value = tf.get_static_value(tensor)
    _require(value is not None)
    return np.asarray(value)


def _only(inputs: list[State], *slots: int) -> Rows:
    """Return the rows that the inputs at these slots have alike. All other inputs must be shared."""
    rows = inputs[slots[0]]
    _require(all(isinstance(inputs[slot], Rows) and inputs[slot] == rows for slot in slots))
    _require(all(state is None for slot, state in enumerate(inputs) if slot not in slots))
    assert isinstance(rows, Rows)
    return rows


def _other_axes(rows: Rows, axes: object, rank: int) -> list[int]:
    """Return the axes counted from the front, none of which may be the examples'."""
    counted = [int(axis) % rank for axis in np.ravel(np.asarray(axes))]
    _require(rows.axis not in counted)
    return counted


def _without(rows: Rows, axes: Sequence[int]) -> Rows:
    return rows._replace(axis=rows.axis - sum(axis < rows.axis for axis in axes))


def _with_new_axis(rows: Rows, axis: int, op: tf.Operation) -> Rows:
    return rows._replace(axis=rows.axis + (axis % op.outputs[0].shape.rank <= rows.axis))


def _vouched(op: tf.Operation, inputs: list[State]) -> State:
    """A rewrite takes examples along the first axis, and hands them on in the same way."""
    if any(isinstance(state, Rows) and state != Rows(0) for state in inputs):
        raise Unproved(f"{op.name} does not get its examples along the first axis")
    if all(state is None or state is FRESH for state in inputs):
        return FRESH
    return Rows(0)


def _has_users_gradient(op: tf.Operation) -> bool:
    try:
        function = get_gradient_function(op)
    except LookupError:
        return False
    if function is None:
        return False
    if op.type != CUSTOM_GRADIENT:
        return not getattr(function, "__module__", "").startswith("tensorflow.")
    # `tf.nn.silu` has a custom gradient too. TensorFlow keeps it inside two closures.
    for name in ("tape_grad_fn", "grad_fn"):
        if inspect.isfunction(function):
            function = inspect.getclosurevars(function).nonlocals.get(name)
    return getattr(function, "__module__", None) != "tensorflow.python.ops.nn_impl"


# Sizes. They may shape a tensor, but never enter its values.

_MAKE_ROWS_FROM_SIZES = ("Fill", "BroadcastTo", "Tile", "Conv2DBackpropInput", "Conv3DBackpropInputV2", "Reshape")


@_rule("Shape")
def _shape(op: tf.Operation, inputs: list[State]) -> State:
    return Sizes(np.eye(op.inputs[0].shape.rank, dtype=int)[_only(inputs, 0).axis])


@_rule("Rank")
def _rank(op: tf.Operation, inputs: list[State]) -> State:
    return None


def _as_sizes(powers: np.ndarray) -> State:
    if not powers.any():
        return None
    return Sizes(np.asarray(powers))


def _powers(op: tf.Operation, inputs: list[State]) -> list[np.ndarray]:
    """Return the powers of the outputs of an op on sizes, by doing to the powers what it does to the sizes."""

    def of(slot: int) -> np.ndarray:
        state, shape = inputs[slot], op.inputs[slot].shape
        _require(shape.is_fully_defined())
        return state.powers if isinstance(state, Sizes) else np.zeros(shape, int)

    _require(all(tensor.dtype.is_integer and tensor.shape.is_fully_defined() for tensor in op.outputs))
    if op.type in ("Identity", "Cast", "ExpandDims", "Squeeze", "Reshape"):
        _require(inputs[1:] in ([], [None]) and op.outputs[0].dtype.size >= 4)
        return [of(0).reshape(op.outputs[0].shape)]
    if op.type == "Mul":
        return [of(0) + of(1)]
    if op.type == "Pack":
        return [np.stack([of(slot) for slot in range(len(inputs))], op.get_attr("axis"))]
    _require(of(0).ndim == 1)
    if op.type == "Unpack":
        return list(of(0))
    if op.type == "ConcatV2":
        return [np.concatenate([of(slot) for slot in range(len(inputs) - 1)])]
    _require(all(state is None for state in inputs[1:]))
    if op.type == "Prod":
        _require(_constant(op.inputs[1]).size == 1)
        return [of(0).sum().reshape(op.outputs[0].shape)]
    if op.type == "GatherV2":
        return [of(0)[_constant(op.inputs[1])]]
    if op.type == "Slice":
        return [of(0)[int(_constant(op.inputs[1])[0]) :][: op.outputs[0].shape[0]]]
    _require(op.type == "StridedSlice")
    return [of(0)[_index(op, [_constant(tensor).tolist() for tensor in op.inputs[1:]])]]


def _rows_of_shape(state: State) -> Rows:
    """Return the rows of a tensor that is made with these sizes as its shape."""
    _require(isinstance(state, Sizes) and state.powers.sum() == 1)
    assert isinstance(state, Sizes)
    return Rows(int(state.powers.argmax()))


def _draw(op: tf.Operation, inputs: list[State]) -> Rows:
    """A draw goes by place in the batch. From a known seed, one more example would change those after it."""
    if not any(state is FRESH for state in inputs):
        raise Unproved(f"{op.name} draws from a fixed seed")
    if inputs[0] is None:
        raise Unproved("the whole batch would share a random draw")
    _require(op.type.startswith(("StatelessRandomUniform", "StatelessRandomNormal", "StatelessTruncatedNormal")))
    _require(all(state is None or state is FRESH for state in inputs[1:]))
    return _rows_of_shape(inputs[0])


@_rule("Fill")
def _fill(op: tf.Operation, inputs: list[State]) -> State:
    _require(inputs[1] is None)
    return _rows_of_shape(inputs[0])


@_rule("BroadcastTo")
def _broadcast(op: tf.Operation, inputs: list[State]) -> State:
    rows = _rows_of_shape(inputs[1])
    return _aligned([op.inputs[0], op.outputs[0]], [inputs[0], rows], op)


@_rule("Tile")
def _tile(op: tf.Operation, inputs: list[State]) -> State:
    if inputs[0] is None:
        rows = _rows_of_shape(inputs[1])
        _require(op.inputs[0].shape[rows.axis] == 1)
        return rows
    rows = _only(inputs, 0)
    _require(_entry(op.inputs[1], rows.axis) == 1)
    return rows


def _entry(vector: tf.Tensor, place: int) -> Any:
    """Return one entry of a tensor whose others may be unknown, or None."""
    known = tf.get_static_value(vector, partial=True)
    if known is None:
        return None
    return np.asarray(known[place]).tolist()


@_rule("Reshape")
def _reshape(op: tf.Operation, inputs: list[State]) -> State:
    """In the order of memory, the examples' runs must neither be cut nor straddle an axis."""
    if not isinstance(inputs[0], Rows):
        _require(inputs[0] is not None)
        return _as_sizes(_powers(op, inputs)[0])
    rows, old, new = inputs[0], op.inputs[0].shape.as_list(), op.outputs[0].shape.as_list()
    if inputs[1] is None:
        _require(new.count(None) == 1)
        axis = new.index(None)
    else:
        axis = _rows_of_shape(inputs[1]).axis
    _require(None not in old[: rows.axis] + new[:axis])
    repeats, cut = divmod(math.prod(old[: rows.axis]) * rows.repeats, math.prod(new[:axis]))
    _require(not cut)
    if inputs[1] is None or repeats > 1:
        run = math.prod(size or 1 for size in old[rows.axis + 1 :])
        _require(None not in new[axis + 1 :] and run % math.prod(new[axis + 1 :]) == 0)
    return Rows(axis, repeats)


# Ops on each entry


@_rule(
    """Identity StopGradient Snapshot EnsureShape CheckNumerics Cast ZerosLike OnesLike SelectV2 ClipByValue Bucketize
    Add AddV2 AddN Sub Mul MulNoNan Div RealDiv DivNoNan FloorDiv FloorMod Mod Pow Maximum Minimum SquaredDifference
    Atan2 Xlogy Xlog1py Xdivy Neg Abs Sign Square Sqrt Rsqrt Reciprocal Exp Expm1 Log Log1p Floor Ceil Round Rint
    Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh Erf Erfc Erfinv Lgamma Digamma
    Relu Relu6 LeakyRelu Elu Selu Sigmoid Softplus Softsign IsNan IsInf IsFinite Complex ComplexAbs Real Imag Conj Angle
    Equal NotEqual Less LessEqual Greater GreaterEqual LogicalAnd LogicalOr LogicalNot
    BitwiseAnd BitwiseOr BitwiseXor Invert LeftShift RightShift LookupTableFindV2
    AsString StringToNumber StringToHashBucketFast StringToHashBucketStrong StringLower StringUpper StringStrip
    StringJoin StringLength StaticRegexReplace"""
)
def _each_entry(op: tf.Operation, inputs: list[State]) -> State:
    return _aligned(op.inputs, inputs, op)


@_rule("Select")
def _select(op: tf.Operation, inputs: list[State]) -> State:
    _require(op.inputs[0].shape.rank in (0, op.outputs[0].shape.rank))
    return _aligned(op.inputs, inputs, op)


def _aligned(tensors: Sequence[tf.Tensor], inputs: list[State], op: tf.Operation) -> Rows:
    """Return the rows that broadcasting gives. A shared tensor may not tell one example's place from another's."""
    rank = op.outputs[0].shape.rank
    _require(all(tensor.shape.rank is not None for tensor in tensors))
    _require(not any(isinstance(state, Sizes) for state in inputs))
    pairs = list(zip(tensors, inputs, strict=True))
    found = {Rows(own.axis + rank - tensor.shape.rank, own.repeats) for tensor, own in pairs if isinstance(own, Rows)}
    _require(len(found) == 1)
    (rows,) = found
    for tensor, state in pairs:
        axis = rows.axis - rank + tensor.shape.rank
        _require(state is not None or axis < 0 or tensor.shape[axis] == 1)
    return rows


# Ops along other axes


@_rule("Sum Mean Max Min Prod Any All EuclideanNorm ArgMax ArgMin")
def _reduction(op: tf.Operation, inputs: list[State]) -> State:
    rows, rank = _only(inputs, 0), op.inputs[0].shape.rank
    axes = _other_axes(rows, _constant(op.inputs[1]), rank)
    if op.outputs[0].shape.rank == rank:
        return rows
    return _without(rows, axes)


@_rule("Cumsum Cumprod CumulativeLogsumexp ReverseV2 Roll SplitV")
def _along_last_input(op: tf.Operation, inputs: list[State]) -> State:
    rows = _only(inputs, 0)
    _other_axes(rows, _constant(op.inputs[-1]), op.inputs[0].shape.rank)
    return rows


@_rule("Split")
def _split(op: tf.Operation, inputs: list[State]) -> State:
    rows = _only(inputs, 1)
    _other_axes(rows, _constant(op.inputs[0]), op.inputs[1].shape.rank)
    return rows


@_rule("ConcatV2")
def _concatenation(op: tf.Operation, inputs: list[State]) -> State:
    rows = _only(inputs, *range(len(inputs) - 1))
    _other_axes(rows, _constant(op.inputs[-1]), op.outputs[0].shape.rank)
    return rows


@_rule("Softmax LogSoftmax TopKV2 FFT IFFT RFFT IRFFT RGBToHSV HSVToRGB AdjustHue AdjustSaturation")
def _along_last_axis(op: tf.Operation, inputs: list[State]) -> State:
    rows = _only(inputs, 0)
    _other_axes(rows, -1, op.inputs[0].shape.rank)
    return rows


@_rule("FFT2D IFFT2D RFFT2D IRFFT2D MatrixBandPart")
def _along_last_two_axes(op: tf.Operation, inputs: list[State]) -> State:
    rows = _only(inputs, 0)
    _other_axes(rows, (-2, -1), op.inputs[0].shape.rank)
    return rows


@_rule("Pad PadV2 MirrorPad")
def _padding(op: tf.Operation, inputs: list[State]) -> State:
    rows = _only(inputs, 0)
    _require(_entry(op.inputs[1], rows.axis) == [0, 0])
    return rows


@_rule("Slice")
def _slice(op: tf.Operation, inputs: list[State]) -> State:
    rows = _only(inputs, 0)
    _require(_entry(op.inputs[1], rows.axis) == 0 and _entry(op.inputs[2], rows.axis) == -1)
    return rows


@_rule("StridedSlice")
def _strided_slice(op: tf.Operation, inputs: list[State]) -> State:
    rows, count = _only(inputs, 0), op.inputs[1].shape[0]
    _require(count)
    bounds = [[_entry(tensor, place) for place in range(count)] for tensor in op.inputs[1:]]
    # An unknown bound must not read as an open one.
    index = list(_index(op, [[-1 if bound is None else bound for bound in own] for own in bounds]))
    if ... not in index:
        index.append(...)
    skipped = op.inputs[0].shape.rank - sum(part is not None and part is not ... for part in index)
    index[index.index(...) : index.index(...) + 1] = [slice(None, None, 1)] * skipped
    place = [place for place, part in enumerate(index) if part is not None][rows.axis]
    _require(index[place] in (slice(None, None, 1), slice(0, None, 1)))
    return rows._replace(axis=sum(not isinstance(part, int) for part in index[:place]))


def _index(op: tf.Operation, bounds: list[list[int]]) -> tuple:
    """Return a strided slice as NumPy would be given it."""
    index: list[object] = []
    for place, (begin, end, stride) in enumerate(zip(*bounds, strict=True)):
        masks = ("ellipsis", "new_axis", "shrink_axis", "begin", "end")
        is_set = {name: op.get_attr(f"{name}_mask") >> place & 1 for name in masks}
        if is_set["ellipsis"]:
            index.append(...)
        elif is_set["new_axis"]:
            index.append(None)
        elif is_set["shrink_axis"]:
            index.append(int(begin))
        else:
            index.append(slice(None if is_set["begin"] else begin, None if is_set["end"] else end, stride))
    return tuple(index)


# Ops that move axes


@_rule("Transpose")
def _transposition(op: tf.Operation, inputs: list[State]) -> State:
    rows = _only(inputs, 0)
    order = _constant(op.inputs[1]) % op.inputs[0].shape.rank
    return rows._replace(axis=order.tolist().index(rows.axis))


@_rule("ExpandDims")
def _expansion(op: tf.Operation, inputs: list[State]) -> State:
    return _with_new_axis(_only(inputs, 0), _constant(op.inputs[1]).item(), op)


@_rule("Pack")
def _stacking(op: tf.Operation, inputs: list[State]) -> State:
    return _with_new_axis(_only(inputs, *range(len(inputs))), op.get_attr("axis"), op)


@_rule("OneHot")
def _one_hot(op: tf.Operation, inputs: list[State]) -> State:
    return _with_new_axis(_only(inputs, 0), op.get_attr("axis"), op)


@_rule("Squeeze Unpack")
def _dropping(op: tf.Operation, inputs: list[State]) -> State:
    rows = _only(inputs, 0)
    axes = op.get_attr("squeeze_dims" if op.type == "Squeeze" else "axis")
    _require(axes != [])
    return _without(rows, _other_axes(rows, axes, op.inputs[0].shape.rank))


@_rule("GatherV2 ResourceGather")
def _gathering(op: tf.Operation, inputs: list[State]) -> State:
    axis, paired = 0, op.get_attr("batch_dims")
    if op.type == "GatherV2":
        _require(op.inputs[0].shape.rank)
        axis = _constant(op.inputs[2]).item() % op.inputs[0].shape.rank
    if paired:
        rows = _only(inputs, 0, 1)
        _require(rows.axis < paired <= axis)
        return rows
    if inputs[0] is None:
        rows = _only(inputs, 1)
        return rows._replace(axis=axis + rows.axis)
    rows = _only(inputs, 0)
    _require(rows.axis != axis)
    if rows.axis < axis:
        return rows
    return rows._replace(axis=rows.axis + op.outputs[0].shape.rank - op.inputs[0].shape.rank)


# Products and images


@_rule("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum")
def _product(op: tf.Operation, inputs: list[State]) -> State:
    """The examples' axis must have one label, which is not summed over."""
    _require(all(tensor.shape.rank is not None for tensor in op.inputs))
    operands, output = product_labels(op)
    found = {(own[rows.axis], rows.repeats) for own, rows in zip(operands, inputs, strict=True) if rows is not None}  # type: ignore[union-attr]
    _require(len(found) == 1)
    ((label, repeats),) = found
    _require(output.count(label) == 1)
    for own, tensor, state in zip(operands, op.inputs, inputs, strict=True):
        _require(own.count(label) <= 1)
        _require(state is not None or label not in own or tensor.shape[own.index(label)] == 1)
    return Rows(output.index(label), repeats)


def product_labels(op: tf.Operation) -> tuple[list[str], str]:
    """Return a letter for each axis of the operands and of the output of a matrix product or an einsum."""
    if op.type == "Einsum":
        equation = op.get_attr("equation").decode()
    else:
        flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
        left = "...ji" if op.get_attr(flags[0]) else "...ij"
        right = "...kj" if op.get_attr(flags[1]) else "...jk"
        equation = f"{left},{right}->...ik"
    free = "".join(letter for letter in string.ascii_letters if letter not in equation)

    def spelt_out(labels: str, tensor: tf.Tensor) -> str:
        # The last of the free letters, so that broadcast axes line up on the right.
        return labels.replace("...", free[len(free) - (tensor.shape.rank - len(labels) + 3) :])

    operands, output = equation.split("->")
    return list(map(spelt_out, operands.split(","), op.inputs)), spelt_out(output, op.outputs[0])


@_rule(
    """BiasAdd Conv2D Conv3D DepthwiseConv2dNative Dilation2D MaxPool MaxPoolV2 MaxPool3D AvgPool AvgPool3D LRN
    ResizeBilinear ResizeNearestNeighbor ResizeBicubic ResizeArea ScaleAndTranslate ExtractImagePatches
    ExtractVolumePatches DepthToSpace SpaceToDepth AdjustContrastv2"""
)
def _each_image(op: tf.Operation, inputs: list[State]) -> State:
    rows = _only(inputs, 0)
    _require(rows.axis == 0 or (op.type == "BiasAdd" and op.get_attr("data_format") == b"NHWC"))
    _other_axes(rows, -1, op.inputs[0].shape.rank)
    return rows


@_rule("ImageProjectiveTransformV3")
def _each_image_by_its_own_transform(op: tf.Operation, inputs: list[State]) -> State:
    _require(_only(inputs, 0, 1) == Rows(0))
    return Rows(0)


@_rule("Conv2DBackpropInput Conv3DBackpropInputV2")
def _transposed_convolution(op: tf.Operation, inputs: list[State]) -> State:
    rows = _only([None, *inputs[1:]], 2)
    _require(rows.axis == _rows_of_shape(inputs[0]).axis == 0)
    return rows


@_rule("SpaceToBatchND BatchToSpaceND")
def _dilation(op: tf.Operation, inputs: list[State]) -> State:
    rows, blocks = _only(inputs, 0), int(_constant(op.inputs[1]).prod())
    _require(rows.axis == 0)
    if op.type == "SpaceToBatchND":
        return Rows(0, rows.repeats * blocks)
    _require(rows.repeats % blocks == 0)
    return Rows(0, rows.repeats // blocks)
