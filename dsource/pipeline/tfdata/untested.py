"""What is left on a TensorFlow that is newer than those tested, and has changed the private parts of tf.data.

Apart from its one trial, this file uses public names alone.
"""

import functools
import importlib
import pkgutil
import re
import tempfile
from pathlib import Path

import tensorflow as tf

from dsource.errors import DsourceError
from dsource.explain import summary

_NEWEST_TESTED = (2, 22)
# Looser than the ops' present names, which a new version may number anew.
_MAY_WRITE = re.compile(r"Cache(?!$)\w*Dataset|CacheDataset|Snapshot|Write(File|r)|^Save")


@functools.cache
def why_stages_are_hidden() -> str | None:
    """Return why dsource cannot read pipelines stage by stage on this TensorFlow, or None if it can."""
    if tuple(map(int, tf.__version__.split(".")[:2])) <= _NEWEST_TESTED:
        return None
    try:
        with tf.init_scope(), tempfile.TemporaryDirectory() as folder:
            _try_known_pipelines(Path(folder))
    except Exception as error:  # A private part may have changed in any way.
        tested = ".".join(map(str, _NEWEST_TESTED))
        return (
            f"dsource is tested up to TensorFlow {tested}, and cannot see into the pipelines of {tf.__version__} "
            f"({summary(error).rstrip('.')})."
        )
    return None


def _try_known_pipelines(folder: Path) -> None:
    """Raise unless their stages are read rightly. A renamed part need not raise by itself, and could hide a cache."""
    importlib.import_module("dsource.pipeline.tfdata.stalls")
    pkgutil.resolve_name("tensorflow.python.ops.script_ops:_py_funcs.get")  # The probe times callbacks through it.
    from dsource.pipeline.tfdata.copies import Copier
    from dsource.pipeline.tfdata.stage import read_pipeline

    (folder / "copies").mkdir()
    copier, path, numbers = Copier(folder / "copies"), str(folder / "store"), tf.data.Dataset.range(4)
    root = read_pipeline(numbers.shuffle(2, seed=1).map(tf.abs).cache(path).batch(2))
    stages = {stage.kind: stage for stage in root.walk()}
    if not (stages["shuffle"].is_seeded and stages["map"].function and root.arguments["batch_size"] == 2):
        raise ValueError("A stage's arguments are not where they were")
    copier.copy(root)
    inner_cache = tf.autograph.experimental.do_not_convert(lambda _: tf.data.Dataset.range(4).cache(path))
    for writer in (numbers.cache(path), numbers.snapshot(path), numbers.flat_map(inner_cache)):
        if copier.without_writes(writer) is writer:
            raise ValueError("A stage that writes files goes unnoticed")


def refuse_if_writing(dataset: tf.data.Dataset) -> None:
    """Raise if reading the pipeline may write files, for when no harmless copy of it can be made."""
    serialized = tf.raw_ops.DatasetToGraphV2(
        input_dataset=tf.data.experimental.to_variant(dataset), external_state_policy=1
    )
    graph = tf.compat.v1.GraphDef.FromString(serialized.numpy())
    if not graph.node or _may_write(graph):
        raise DsourceError(
            f"{why_stages_are_hidden()} So it cannot read this one without the risk of writing a cache or other "
            "files of yours. Leave out the file cache or snapshot, or upgrade dsource."
        )


def _may_write(graph: tf.compat.v1.GraphDef) -> bool:
    for nodes in (graph.node, *(function.node_def for function in graph.library.function)):
        empty_texts = {node.name for node in nodes if node.op == "Const" and _is_empty_text(node)}
        for node in nodes:
            # A cache with no file name is in memory.
            is_in_memory = "Cache" in node.op and any(name.partition(":")[0] in empty_texts for name in node.input)
            if _MAY_WRITE.search(node.op) and not is_in_memory:
                return True
    return False


def _is_empty_text(constant: tf.compat.v1.NodeDef) -> bool:
    value = constant.attr["value"].tensor
    return value.dtype == tf.string.as_datatype_enum and not any(value.string_val) and not value.tensor_content
