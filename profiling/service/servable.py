"""What keeps a pipeline from running in other processes, or from giving each of them the same order."""

from pathlib import Path

import tensorflow as tf

from dsource.errors import DsourceError
from dsource.explain import quote_line
from dsource.pipeline.tfdata.stage import Stage
from dsource.profiling.tfdata import randomness
from dsource.usercode import library_of


def refusal(stage: Stage, cause: str, fix: str) -> DsourceError:
    site = stage.site
    message = (
        f"The tf.data service cannot run this pipeline: its `{site.called if site else stage.kind}` {cause}. {fix}"
    )
    is_users = site and library_of(site.file) is None and Path(site.file).is_file()
    return DsourceError(f"{message}\n{quote_line(site.file, site.line)}" if site and is_users else message)


def order_refusal(stage: Stage, culprit: Stage) -> DsourceError:
    """For a stage that works by position, on an input that `culprit` makes different in each process."""
    if culprit.kind == "shuffle":
        fix = f"Shuffle after the `{stage.kind}`, or give the shuffle a seed and reshuffle_each_iteration=False."
    elif culprit.kind == "random":
        fix = "Draw random numbers inside a map, and mix data sets with concatenate and shuffle."
    else:
        fix = f"Draw its random numbers after the `{stage.kind}`."
    cause = f"needs the same elements in the same order on every worker, which `{culprit.kind}` does not give"
    return refusal(stage, cause, fix)


def require_servable(root: Stage) -> None:
    for stage in root.walk():
        if randomness.runs_python(stage):
            raise refusal(
                stage,
                "calls Python (numpy_function, py_function or a generator), which workers do not have",
                "Write it with TensorFlow ops, or leave out --service and --workers.",
            )
        if stage.kind == "data_service":
            raise refusal(stage, "already reads from a service", "Leave out --service and --workers.")
        if randomness.writes_variables(stage) and not randomness.draws_from_seed(stage):
            raise refusal(
                stage, "writes a variable, and each worker would write a copy", "Move that state into the model."
            )
        if _repeats_its_draws(stage) and not any(map(is_fresh_shuffle, stage.walk())):
            raise refusal(
                stage,
                "draws seeded random numbers, which a worker starts again in each epoch, so every example would get "
                "the same ones each time",
                "Shuffle ahead of it.",
            )


def length_of(stage: Stage) -> int:
    with tf.init_scope():  # Shares are built inside a traced function.
        return stage.length


def is_fresh_shuffle(stage: Stage) -> bool:
    return stage.kind == "shuffle" and stage.arguments.get("reshuffle_each_iteration", True)


def unrepeatable_stage(root: Stage) -> Stage | None:
    """A stage that may give two processes different elements, or the same ones in a different order."""
    return next((stage for stage in root.walk() if not _is_repeatable(stage)), None)


def _is_repeatable(stage: Stage) -> bool:
    if stage.kind == "shuffle":
        if length_of(stage) == 1:  # As when tensorflow-datasets shuffles its only file.
            return True
        return not is_fresh_shuffle(stage) and bool(int(stage.dataset._seed) or int(stage.dataset._seed2))
    return not randomness.is_random(stage)


def _repeats_its_draws(stage: Stage) -> bool:
    if not stage.function or not randomness.draws_values(stage):
        return False
    draws = [node for node in stage.function.nodes if node.op in randomness.stateful_draws(stage)]
    seeded = any(name in node.attr and node.attr[name].i for node in draws for name in ("seed", "seed2"))
    return seeded or randomness.writes_variables(stage)
