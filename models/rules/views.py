"""Ops that only rearrange a weight on its way to being used. They leave norms as they are."""

import numpy as np
import tensorflow as tf

from dsource.models.rules.forms import Form
from dsource.models.rules.registry import NoRule, view


@view("ReadVariableOp", "Identity", "Cast")
def unchanged(op: tf.Operation, form: Form) -> Form:
    return form


@view("Reshape", "ExpandDims", "Squeeze")
def reshaped(op: tf.Operation, form: Form) -> Form:
    if not op.inputs[0].shape.is_fully_defined():
        raise NoRule(f"its shape is not fixed where {op.type} uses it")
    return form.reshaped(op.inputs[0].shape.as_list())


@view("Transpose")
def transposed(op: tf.Operation, form: Form) -> Form:
    if (order := tf.get_static_value(op.inputs[1])) is None:
        raise NoRule("it is transposed in an order that is not fixed")
    return form.transposed(np.argsort(order).tolist())
