"""`--features`: a model that describes each example, in place of the descriptions that know nothing of objects."""

import functools
import json
import math
from pathlib import Path

import keras
import numpy as np
from keras import ops

from dsource import DsourceError, nest
from dsource.explain import summary
from dsource.files import for_real
from dsource.models import prepare
from dsource.models.methods import require_backend
from dsource.models.scoring.features import Extractor
from dsource.models.training.target import LoadObject
from dsource.nest import Element

PRESETS = {"dinov2-small": "facebook/dinov2-small"}
_FILES = ("config.json", "model.safetensors")
# ImageNet's, with which DINOv2 was trained.
_MEAN, _DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
# Pictures are enlarged fourfold, within these limits. The time grows with the square of the side.
_LEAST_SIDE, _MOST_SIDE = 112, 224


def extractor_named(name: str, load: LoadObject) -> Extractor:
    require_backend("--features")
    if name in PRESETS:
        return of_dinov2(downloaded(name), name)
    if Path(name).is_dir():
        return of_dinov2(Path(name), Path(name).name)
    return of_keras_model(prepare.own_model(name, load), Path(name).name)


def of_keras_model(model: keras.Model, name: str) -> Extractor:
    """Describe an example by the model's outputs, averaged over any places or steps."""
    shape = getattr(model, "input_shape", None)

    def describe(features: Element) -> np.ndarray:
        try:
            outputs = model.predict_on_batch(_fitted_to(shape, features))
        except Exception as error:
            raise DsourceError(f"--features {name} cannot take the data's features. {summary(error)}") from error
        arrays = [np.asarray(output, np.float32) for output in nest.flatten(outputs)]
        return np.hstack([array.mean(axis=tuple(range(1, array.ndim - 1))).reshape(len(array), -1) for array in arrays])

    return Extractor(name, describe)


def _fitted_to(shape: object, features: Element) -> Element:
    """Return pictures at the size and in the colours that a model's input has, and other features as they are."""
    if not (isinstance(shape, tuple) and len(shape) == 4 and getattr(features, "ndim", 0) in (3, 4)):
        return features
    pictures = features if features.ndim == 4 else features[..., None]
    if pictures.shape[3] == 1 and shape[3] == 3:
        pictures = pictures.repeat(3, axis=3)
    if None not in shape[1:3] and pictures.shape[1:3] != shape[1:3] and pictures.shape[3] == shape[3]:
        pictures = ops.image.resize(pictures.astype(np.float32), shape[1:3], antialias=True)
    return pictures


def downloaded(preset: str) -> Path:
    """Return the folder of a preset's files, which come from the Hugging Face hub unless they are in its cache."""
    try:
        import huggingface_hub
    except ImportError:
        raise DsourceError(f"--features {preset} needs two more packages: pip install 'dsource[pretrained]'") from None
    try:
        paths = [for_real(functools.partial(huggingface_hub.hf_hub_download, PRESETS[preset], name)) for name in _FILES]
        return Path(paths[0]).parent
    except Exception as error:  # Its HTTP client's errors have no common class.
        raise DsourceError(
            f"{PRESETS[preset]} could not be downloaded. {summary(error)}\n"
            f"Fetch its {' and '.join(_FILES)} elsewhere, and give --features their folder."
        ) from error


def of_dinov2(folder: Path, name: str) -> Extractor:
    """Describe a picture by DINOv2's class token (Oquab and others, 2023), from the files that its makers publish."""
    try:
        from safetensors import SafetensorError
        from safetensors.numpy import load_file
    except ImportError:
        raise DsourceError(f"--features {name} needs safetensors: pip install 'dsource[pretrained]'") from None
    try:
        config = json.loads((folder / _FILES[0]).read_text())
        if config["model_type"] != "dinov2" or config["use_swiglu_ffn"]:
            raise ValueError(f"this is a {config['model_type']} model")
        network = _Dinov2(config, load_file(folder / _FILES[1]))
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        needs = f"the {' and '.join(_FILES)} of a small, base or large DINOv2"
        raise DsourceError(f"--features {name} must hold {needs}. {summary(error)}") from error
    return Extractor(name, _Preparing(network), takes_pictures=True)


class _Preparing:
    """Gives the network square RGB pictures in ImageNet's scale. The first batch shows their size and range."""

    def __init__(self, network: "_Dinov2") -> None:
        self._network = network
        self._side, self._low, self._span = 0, 0.0, 1.0

    def __call__(self, pictures: np.ndarray) -> np.ndarray:
        pictures = pictures[..., :3] if pictures.shape[3] >= 3 else pictures[..., :1].repeat(3, axis=3)
        if not self._side:
            patches = math.ceil(np.clip(4 * max(pictures.shape[1:3]), _LEAST_SIDE, _MOST_SIDE) / self._network.patch)
            self._side = patches * self._network.patch
            self._low, self._span = _usual_range(pictures[np.isfinite(pictures)])
        scaled = ((pictures.astype(np.float32) - self._low) / self._span - _MEAN) / _DEVIATION
        size = (self._side, self._side)
        resized = ops.image.resize(scaled, size, "bicubic", antialias=True, data_format="channels_last")
        return np.asarray(self._network.predict_on_batch(resized))


def _usual_range(values: np.ndarray) -> tuple[float, float]:
    """Return black, and the span from there to white."""
    low, high = float(values.min(initial=0)), float(values.max(initial=0))
    for black, white in ((0, 1), (-1, 1), (0, 255)):
        slack = 0.05 * min(white - black, 2)
        if black - slack <= low and high <= white + slack:
            return black, white - black
    return low, high - low


class _Dinov2(keras.Model):
    """A vision transformer that only predicts, over weights with the names and layouts of the published files."""

    def __init__(self, config: dict[str, Element], arrays: dict[str, np.ndarray]) -> None:
        super().__init__(name="dinov2")
        self.patch, self._heads = config["patch_size"], config["num_attention_heads"]
        self._depth, self._epsilon = config["num_hidden_layers"], config["layer_norm_eps"]
        self._arrays = {
            name: keras.Variable(array.T if array.ndim == 2 else array, dtype="float32", trainable=False)
            for name, array in arrays.items()
        }
        self.built = True

    def call(self, pictures: Element) -> Element:
        tokens = self._embedded(pictures)
        for number in range(self._depth):
            block = f"encoder.layer.{number}"
            attended = self._attention(f"{block}.attention", self._normalized(f"{block}.norm1", tokens))
            tokens += attended * self._arrays[f"{block}.layer_scale1.lambda1"]
            if number == self._depth - 1:
                tokens = tokens[:, :1]
            hidden = self._dense(f"{block}.mlp.fc1", self._normalized(f"{block}.norm2", tokens))
            mixed = self._dense(f"{block}.mlp.fc2", ops.gelu(hidden, approximate=False))
            tokens += mixed * self._arrays[f"{block}.layer_scale2.lambda1"]
        return self._normalized("layernorm", tokens[:, 0])

    def _embedded(self, pictures: Element) -> Element:
        kernel = ops.transpose(self._arrays["embeddings.patch_embeddings.projection.weight"], (2, 3, 1, 0))
        patches = ops.conv(pictures, kernel, self.patch, data_format="channels_last")
        patches += self._arrays["embeddings.patch_embeddings.projection.bias"]
        positions = self._arrays["embeddings.position_embeddings"]
        trained_side, width = math.isqrt(positions.shape[1] - 1), positions.shape[2]
        grid = ops.reshape(positions[:, 1:], (1, trained_side, trained_side, width))
        patches += ops.image.resize(grid, patches.shape[1:3], "bicubic", data_format="channels_last")
        patches = ops.reshape(patches, (-1, patches.shape[1] * patches.shape[2], width))
        first = self._arrays["embeddings.cls_token"] + positions[:, :1]
        return ops.concatenate([ops.zeros_like(patches[:, :1]) + first, patches], axis=1)

    def _attention(self, name: str, tokens: Element) -> Element:
        count, width = tokens.shape[1:]
        query, key, value = (
            ops.reshape(self._dense(f"{name}.attention.{part}", tokens), (-1, count, self._heads, width // self._heads))
            for part in ("query", "key", "value")
        )
        attended = ops.reshape(ops.dot_product_attention(query, key, value), (-1, count, width))
        return self._dense(f"{name}.output.dense", attended)

    def _dense(self, name: str, values: Element) -> Element:
        return ops.matmul(values, self._arrays[f"{name}.weight"]) + self._arrays[f"{name}.bias"]

    def _normalized(self, name: str, values: Element) -> Element:
        mean, variance = ops.moments(values, [-1], keepdims=True)
        standardized = (values - mean) * ops.rsqrt(variance + self._epsilon)
        return standardized * self._arrays[f"{name}.weight"] + self._arrays[f"{name}.bias"]
