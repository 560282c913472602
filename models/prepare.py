"""Making a model ready for a source: built, compiled, and shown to fit the data."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from dsource import DsourceError, nest
from dsource.explain import explain
from dsource.models import networks
from dsource.models.data_sample import DataSample
from dsource.models.saving import load_saved
from dsource.models.task import Task, infer_task, task_for_outputs

DEFAULT_LEARNING_RATE = 0.02
DEFAULT_MOMENTUM = 0.9


def reference_network(name: str, sample: DataSample, **mlp_options: Any) -> keras.Model:
    """`mlp` or `lenet5`, with the inputs and outputs that the data needs."""
    labels = sample.first_batch[1]
    if labels is None:
        raise DsourceError(f"{name} needs labels, but the data holds only features. Yield (features, labels).")
    task = reference_task(sample)
    has_one_answer = len(np.shape(labels)) == 1 or (
        len(np.shape(labels)) == 2 and sample.labels[0].shape[1] == (1 if task.kind == "class ids" else task.outputs)
    )
    if nest.is_nested(labels) or not has_one_answer:
        raise DsourceError(
            f"{name} predicts one class or vector per example, but a batch's labels have the shape "
            f"{nest.map_structure(lambda leaf: str(np.shape(leaf)), labels)}. "
            "Give your own model with --model file.py:name."
        )
    if name == "mlp":
        return networks.mlp(sample.feature_specs, task.outputs, **mlp_options)
    return networks.lenet5(sample.feature_specs, task.outputs, any_size=sample.sizes_may_vary)


def reference_task(sample: DataSample) -> Task:
    spec = nest.flatten(sample.label_specs)[0]
    return infer_task(spec, sample.labels[0], is_whole_epoch=sample.is_whole_epoch)


def own_model(name: str, load_object: Callable[[str], Any]) -> keras.Model:
    """The model in a .keras file, or the one that `file.py:name` is or makes."""
    item = load_saved(name) if name.endswith(".keras") else load_object(name)
    model = item() if callable(item) and not isinstance(item, keras.Layer) else item
    if not isinstance(model, keras.Model):
        raise DsourceError(
            f"{name} gives a {type(model).__name__}, not a keras.Model. "
            "Name a model, or a function or class that makes one."
        )
    return model


def make_ready(model: keras.Model, sample: DataSample, *, loss: Any = None) -> None:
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


def _compile(model: keras.Model, outputs: Any, sample: DataSample, loss: Any) -> None:
    if sample.label_specs is None:
        raise DsourceError("The data has no labels, so no loss can be chosen. Compile the model yourself.")
    if [*dict(nest.flatten_with_paths(outputs))] != [*dict(nest.flatten_with_paths(sample.label_specs))]:
        raise DsourceError(
            "The model's outputs are not nested like the labels, so no loss can be chosen. Compile the model yourself."
        )
    losses, metrics = [], []
    columns = zip(nest.flatten(outputs), nest.flatten(sample.label_specs), sample.labels, strict=True)
    for output, spec, labels in columns:
        task = task_for_outputs(output.shape[-1] if len(output.shape) > 1 else 1, spec, labels)
        if loss == "crossentropy" and task.kind == "regression":
            raise DsourceError("crossentropy needs classes, but the labels are other numbers. Use --loss mse.")
        from_logits = not _are_probabilities(model, output, task)
        losses.append(task.loss(from_logits=from_logits) if loss in (None, "crossentropy") else loss)
        metrics.append(task.metric(from_logits=from_logits))
    model.compile(
        getattr(model, "optimizer", None) or keras.optimizers.SGD(DEFAULT_LEARNING_RATE, DEFAULT_MOMENTUM),
        nest.pack_as(outputs, losses),
        metrics=nest.pack_as(outputs, metrics) if nest.is_nested(outputs) else metrics,
    )


def _are_probabilities(model: keras.Model, output: Any, task: Task) -> bool:
    values = keras.ops.convert_to_numpy(keras.ops.cast(output, "float32"))
    if values.min() < 0 or values.max() > 1:
        return False
    if task.kind != "binary":
        return bool(np.allclose(values.sum(axis=-1), 1, atol=0.01))
    # An untrained network's logits may all lie between 0 and 1 by chance.
    history = getattr(getattr(model, "outputs", [None])[0], "_keras_history", None)
    last = history.operation if history and len(model.outputs) == 1 else (model.layers or [None])[-1]
    return hasattr(output, "_keras_logits") or getattr(last, "activation", None) is not keras.activations.linear
