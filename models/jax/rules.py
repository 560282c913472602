"""A weight's gradient at one site, from the other operand there and the gradient of the result.

Both come with a first axis that counts the steps of the loops around the site. The form is that of a batch of one.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from dsource.models.jax.forms import Form, Outer, Rows
from dsource.models.jax.sites import Site, spec_of


def has_rule(site: Site) -> bool:
    name, options = site.equation.primitive.name, site.equation.params
    if any(not spec_of(atom).size for atom in site.equation.invars) or not all(site.loops):
        return False
    if name == "dot_general":
        _, (batch_axes, _) = options["dimension_numbers"]
        return not batch_axes and not jnp.issubdtype(site.result.dtype, jnp.complexfloating)
    if name == "conv_general_dilated":
        is_plain = {options["feature_group_count"], options["batch_group_count"], *options["lhs_dilation"]} == {1}
        return is_plain and site.slot == 1
    if name == "gather" and site.slot == 0:
        shape, rank = site.weight_shape, site.result.ndim
        whole_rows = lax.GatherDimensionNumbers(tuple(range(rank - len(shape) + 1, rank)), (0,), (0,))
        return options["dimension_numbers"] == whole_rows and tuple(options["slice_sizes"]) == (1, *shape[1:])
    return False


def form_at(site: Site, operand: jax.Array, gradient: jax.Array, dtype: jnp.dtype) -> Form:
    steps, loops = math.prod(site.loops), len(site.loops)
    operand = jnp.reshape(operand, (steps, *jnp.shape(operand)[loops:]))
    gradient = gradient.reshape(steps, *gradient.shape[loops:]).astype(dtype)
    return _RULES[site.equation.primitive.name](site, operand, gradient)


def _product(site: Site, operand: jax.Array, gradient: jax.Array) -> Form:
    contracted, _ = site.equation.params["dimension_numbers"]
    shape, summed = site.weight_shape, tuple(contracted[site.slot])
    kept = tuple(axis for axis in range(len(shape)) if axis not in summed)
    left = _as_terms(operand.astype(gradient.dtype), [axis + 1 for axis in contracted[1 - site.slot]])
    # The result has the first operand's remaining axes, and then the second's.
    first_kept = 1
    if site.slot == 1:
        first_kept = gradient.ndim - len(kept)
    return Outer(left, _as_terms(gradient, list(range(first_kept, first_kept + len(kept)))), shape, summed + kept)


def _convolution(site: Site, images: jax.Array, gradient: jax.Array) -> Form:
    options, shape = site.equation.params, site.weight_shape
    image_axes, (outputs, inputs, *window_axes), result_axes = options["dimension_numbers"]
    images, gradient = _channels_last(images, image_axes).astype(gradient.dtype), _channels_last(gradient, result_axes)
    padding = [(0, 0, 0), *((low, high, 0) for low, high in options["padding"]), (0, 0, 0)]
    patches = lax.pad(images, jnp.zeros((), images.dtype), padding)
    # From the last axis to the first, each place's window moves into the channels.
    for axis in reversed(range(len(window_axes))):
        stride, dilation = options["window_strides"][axis], options["rhs_dilation"][axis]
        span = (gradient.shape[axis + 1] - 1) * stride + 1
        starts = range(0, shape[window_axes[axis]] * dilation, dilation)
        shifted = [lax.slice_in_dim(patches, start, start + span, stride, axis + 1) for start in starts]
        patches = jnp.concatenate(shifted, axis=-1)
    return Outer(_as_terms(patches, [-1]), _as_terms(gradient, [-1]), shape, (*window_axes, inputs, outputs))


def _lookup(site: Site, indices: jax.Array, gradient: jax.Array) -> Form:
    shape, indices = site.weight_shape, indices.reshape(1, -1).astype(jnp.int32)
    values, rows = gradient.reshape(1, indices.size, -1), jnp.clip(indices, 0, shape[0] - 1)
    if site.equation.params["mode"] != lax.GatherScatterMode.CLIP:
        values = jnp.where((rows == indices)[..., None], values, 0)
    return Rows(rows, values, shape)


_RULES: dict[str, Callable[[Site, jax.Array, jax.Array], Form]] = {
    "dot_general": _product,
    "conv_general_dilated": _convolution,
    "gather": _lookup,
}


def _as_terms(array: jax.Array, axes: list[int]) -> jax.Array:
    """Return shape (1, terms, width), where the width runs over these axes and the terms over all others."""
    width = math.prod(array.shape[axis] for axis in axes)
    return jnp.moveaxis(array, axes, list(range(-len(axes), 0))).reshape(1, -1, width)


def _channels_last(array: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """Return shape (steps × images, *space, channels), given the axes of the images, the channels and space."""
    images, channels, *space = (axis + 1 for axis in axes)
    array = array.transpose(0, images, *space, channels)
    return array.reshape(-1, *array.shape[2:])
