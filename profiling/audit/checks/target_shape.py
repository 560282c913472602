"""Targets that do not have the form which their loss takes, so that it silently compares the wrong things."""

from collections.abc import Iterator

from dsource.profiling.audit.evidence import Evidence, ModeData
from dsource.profiling.audit.losses import LossCall, Losses
from dsource.profiling.audit.registry import APPLIED, CannotTell, Fault, Outcomes, Suspicion, check
from dsource.profiling.audit.rows import Shape

_SAME_SHAPE = "Give the targets and the predictions one shape, as with `y.reshape(prediction.shape)` or `squeeze(-1)`."
# These take a class number for a row of predictions, or are the user's own and may take anything.
_ANY_SHAPE = ("cross_entropy", "nll_loss", "softmax_cross_entropy_with_integer_labels", "keras")
_ROUNDING = 1e-3


@check("target-shape")
def target_shape(evidence: Evidence) -> Outcomes:
    yield from in_calls(evidence.training.watched.losses, evidence.loss_calls, evidence.train)
    if evidence.training.call and not evidence.loss_calls:
        yield CannotTell("the script calls no loss that is known, and its own arithmetic pairs no unrelated examples")


def in_calls(losses: Losses, calls: list[LossCall], train: ModeData | None = None) -> Outcomes:
    for call in calls:
        yield APPLIED
        yield from _broadcast(call)
        if "binary_" in call.name:
            yield from _outside_0_to_1(call, losses.ranges.get(call) or _range_of_labels(train, call))
        if call.name == "keras.categorical_crossentropy" and call.predicted[-1:] == (1,):
            yield Fault(
                "categorical_crossentropy is given one prediction for each example, which it takes for the only class.",
                "Use binary_crossentropy, or one output for each class with sparse_categorical_crossentropy.",
                line=call.line,
            )
    if losses.tokens and all(tokens.shift == 2 for tokens in losses.tokens):
        yield Suspicion(
            "The targets that reach the loss are the input ids two places on, so they are shifted twice.",
            "Shift once. Models of the transformers library shift their labels themselves: give them the input ids.",
            line=losses.tokens[0].line,
        )


def _broadcast(call: LossCall) -> Iterator[Fault]:
    predicted, target = call.predicted, call.target
    if call.name in _ANY_SHAPE or "sparse" in call.name or "ctc" in call.name or not (predicted and target):
        return
    if call.name.startswith("keras."):
        predicted, target = _squeezed(predicted, target), _squeezed(target, predicted)
    shapes = f"predictions of the shape {_text(call.predicted)} with targets of the shape {_text(call.target)}"
    if call.is_arithmetic:
        yield Suspicion(
            f"This line combines the shapes {_text(predicted)} and {_text(target)}. They broadcast, so that each "
            "example is paired with every other in its batch.",
            _SAME_SHAPE,
            line=call.line,
        )
    elif len(predicted) != len(target):
        if predicted[0] == target[0] != 1:
            message = f"{_name(call)} compares {shapes}, so that each example is set against every other's target."
            yield Fault(message, _SAME_SHAPE, line=call.line)
    elif any(None not in sizes and sizes[0] != sizes[1] for sizes in zip(predicted[1:], target[1:], strict=True)):
        message = f"{_name(call)} compares {shapes}, so that one value stands for several."
        yield Suspicion(message, _SAME_SHAPE, line=call.line)


def _squeezed(shape: Shape, other: Shape) -> Shape:
    """Return the shape without a last axis of 1 that the other lacks, which Keras drops."""
    return shape[:-1] if len(shape) == len(other) + 1 and shape[-1] == 1 else shape


def _range_of_labels(train: ModeData | None, call: LossCall) -> tuple[float, float] | None:
    """Return the range of the only label, if Keras' `fit` hands that to the loss as it is."""
    if train is None or not train.epochs:
        return None
    labels = train.first.of_role("labels")
    if len(labels) != 1 or not labels[0]["low"].size or call.line not in (None, train.call):
        return None
    return float(labels[0]["low"].min()), float(labels[0]["high"].max())


def _outside_0_to_1(call: LossCall, values: tuple[float, float] | None) -> Iterator[Fault]:
    if values and (values[0] < -_ROUNDING or values[1] > 1 + _ROUNDING):
        yield Suspicion(  # Such places may be masked out afterwards.
            f"{_name(call)} takes targets from 0 to 1, but is given some from {values[0]:.4g} to {values[1]:.4g}.",
            "Make the labels 0 and 1. A mask that was saved as a picture has 0 and 255.",
            line=call.line,
        )


def _name(call: LossCall) -> str:
    return call.name.removeprefix("keras.")


def _text(shape: Shape) -> str:
    return str(shape).replace("None", "batch")
