"""Making a model ready for a source: built, compiled, and shown to fit the data."""

from collections.abc import Callable, Sequence

import keras
import numpy as np

from dsource import DsourceError, keras_compat, nest
from dsource.explain import explain
from dsource.keras_compat import LossArgument
from dsource.models import networks
from dsource.models.data_sample import DataSample
from dsource.models.saving import load_saved
from dsource.models.task import Task, infer_task, task_for_outputs
from dsource.nest import Element

DEFAULT_LEARNING_RATE = 0.02
DEFAULT_MOMENTUM = 0.9


def reference_network(
    name: str,
    sample: DataSample,
    *,
    widths: Sequence[int] = networks.DEFAULT_WIDTHS,
    activation: str = networks.DEFAULT_ACTIVATION,
    has_intercept: bool = False,
) -> keras.Model:
    """Return the network with the inputs and outputs that the data needs. Encoded rows may hold their own intercept."""
    labels = sample.first_batch[1]
    if labels is None:
        raise DsourceError(f"{name} needs labels, but the data holds only features. Yield (features, labels).")
    if nest.is_nested(labels):
        raise DsourceError(
            f"{name} predicts one class or vector per example, but the labels have several parts, as boxes do. "
            "Give your own model with --model file.py:name."
        )
    task = reference_task(sample)
    label_width = 1 if task.kind == "class ids" else task.outputs
    rank = len(np.shape(labels))
    has_one_answer = rank == 1 or (rank == 2 and sample.labels[0].shape[1] == label_width)
    if not has_one_answer:
        raise DsourceError(
            f"{name} predicts one class or vector per example, but a batch's labels have the shape "
            f"{np.shape(labels)}. "
            "Give your own model with --model file.py:name."
        )
    if name == "linear":
        return networks.linear(sample.feature_specs, task.outputs, has_bias=not has_intercept)
    if name == "mlp":
        return networks.mlp(sample.feature_specs, task.outputs, widths=widths, activation=activation)
    return networks.lenet5(sample.feature_specs, task.outputs, any_size=sample.sizes_may_vary)


def reference_task(sample: DataSample) -> Task:
    spec = nest.flatten(sample.label_specs)[0]
    return infer_task(spec, sample.labels[0], is_whole_epoch=sample.is_whole_epoch)


def own_model(name: str, load_object: Callable[[str], object]) -> keras.Model:
    """Return the model in a .keras file, or the one that `file.py:name` is or makes."""
    model = load_saved(name) if name.endswith(".keras") else load_object(name)
    if callable(model) and not isinstance(model, keras.Layer):
        model = model()
    if not isinstance(model, keras.Model):
        raise DsourceError(
            f"{name} gives a {type(model).__name__}, not a keras.Model. "
            "Name a model, or a function or class that makes one."
        )
    return model


def make_ready(model: keras.Model, sample: DataSample, *, loss: LossArgument = None) -> None:
    """Build `model`, and compile it unless it is compiled and no other `loss` is asked for.

    `loss` is whatever `compile` takes, or "crossentropy" for the kind that suits the labels and outputs.
    """
    keeps_settings = model.compiled and model.optimizer is not None and loss is None
    has_own_step = type(model).train_step is not keras.Model.train_step
    if keeps_settings and has_own_step and (model.built or type(model).call is keras.Model.call):
        return  # Only its own step knows what it does with a batch.
    x, y = sample.first_batch
    try:
        outputs = model(x)
    except Exception as error:
        raise DsourceError(f"The model does not fit the data's features. {explain(error)}") from error
    if not keeps_settings:
        _compile(model, outputs, sample, loss)
    if has_own_step:
        return
    try:
        model.compute_loss(x, nest.map_structure(keras.ops.convert_to_tensor, y), outputs)
    except Exception as error:
        raise DsourceError(f"The model's outputs and loss do not fit the data's labels. {explain(error)}") from error


def _compile(model: keras.Model, outputs: Element, sample: DataSample, loss: LossArgument) -> None:
    if sample.label_specs is None:
        raise DsourceError("The data has no labels, so no loss can be chosen. Compile the model yourself.")
    if [*dict(nest.flatten_with_paths(outputs))] != [*dict(nest.flatten_with_paths(sample.label_specs))]:
        raise DsourceError(
            "The model's outputs are not nested like the labels, so no loss can be chosen. Compile the model yourself."
        )
    losses, metrics = [], []
    columns = zip(nest.flatten(outputs), nest.flatten(sample.label_specs), sample.labels, strict=True)
    for output, spec, labels in columns:
        task = task_for_outputs(_width(output), spec, labels)
        if loss == "crossentropy" and task.kind == "regression":
            raise DsourceError("crossentropy needs classes, but the labels are other numbers. Use --loss mse.")
        from_logits = not _are_probabilities(model, output, task)
        if loss in (None, "crossentropy"):
            losses.append(task.loss(from_logits=from_logits))
        else:
            losses.append(loss)
        metrics.append(task.metric(from_logits=from_logits))
    if nest.is_nested(outputs):
        metrics = nest.pack_as(outputs, metrics)
    optimizer = getattr(model, "optimizer", None) or keras.optimizers.SGD(DEFAULT_LEARNING_RATE, DEFAULT_MOMENTUM)
    model.compile(optimizer, nest.pack_as(outputs, losses), metrics=metrics)


def _width(output: Element) -> int:
    if len(output.shape) > 1:
        return output.shape[-1]
    return 1


def _are_probabilities(model: keras.Model, output: Element, task: Task) -> bool:
    values = keras.ops.convert_to_numpy(keras.ops.cast(output, "float32"))
    if values.min() < 0 or values.max() > 1:
        return False
    if task.kind != "binary":
        return bool(np.allclose(values.sum(axis=-1), 1, atol=0.01))
    # An untrained network's logits may all lie between 0 and 1 by chance.
    if keras_compat.get_logits(output) is not None:
        return True
    return getattr(_last_layer(model), "activation", None) is not keras.activations.linear


def _last_layer(model: keras.Model) -> keras.Operation | None:
    outputs = getattr(model, "outputs", None) or []
    if len(outputs) == 1:
        return keras_compat.producing_layer(outputs[0])
    return next(reversed(model.layers), None)
