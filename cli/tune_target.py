"""Loading the target of `tune`: in the command's own process, and again in each fresh one that proves a patch."""

import contextlib
import dataclasses
import functools
import io
import itertools
import multiprocessing
import os
import random
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from dsource import Mode
from dsource.cli.guard import exits, leftovers
from dsource.cli.guard.protection import current_guard, guarding
from dsource.cli.model_option import load_model
from dsource.cli.scripts.rewriting import pin_sources
from dsource.cli.target import load_target
from dsource.explain import explain
from dsource.gpu_memory import keep_tensorflow_off_gpus
from dsource.inputs import Inputs, Source
from dsource.patches import Function, Patches
from dsource.pipeline.tfdata.hooks import seeding_eager_ops
from dsource.profiling.measure.waste import Training
from dsource.profiling.tuning.request import Request
from dsource.profiling.tuning.safety.watch import CONFIGURATIONS, Watch, watching
from dsource.profiling.tuning.settings import Settings
from dsource.profiling.tuning.tuner import answer_for_proof, see_loader
from dsource.usercode import Line

if TYPE_CHECKING:
    import keras

_START = "from dsource.cli.tune_target import serve; serve()"
# Otherwise the first of the three processes to use a GPU takes all of its memory.
_GPU_VARIABLES = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
_ENDING_SECONDS = 5


@dataclass(frozen=True, kw_only=True)
class Order:
    """What was typed."""

    target: str
    script_args: tuple[str, ...]
    set_values: dict[str, object]
    settings: Settings
    epochs: int | None
    model: str | None
    step_time: float | None
    mode: str
    batch_size: int | None
    duration: float
    timeout: float
    # For a proof, what the command's own process has found. It need not rehearse the script again.
    rehearsed: Request | None = None


def rehearse(order: Order) -> tuple[Source, Request, Watch]:
    """Load the target, and see what the script does to its loaders while it trains."""
    with watching() as watch:
        source, request = load(order, functools.partial(see_loader, watch))
    guard = current_guard()
    touched, new = guard.outside(functools.partial(leftovers.changes, guard.scratch))
    watch.see_held_back([*touched, *(file.path for file in new)])
    return source, request, watch


def load(order: Order, on_loader: Callable[[object], None] | None = None) -> tuple[Source, Request]:
    known = order.rehearsed
    loaded = load_target(
        order.target,
        order.set_values,
        order.script_args,
        loop_timeout=order.timeout,
        on_loader=on_loader,
        stop_at_step_of=known.training_number if known else None,
    )

    def make_model(inputs: Inputs) -> "keras.Model":
        if order.model:
            return load_model(order.model, inputs)
        return loaded.model

    if known:
        has_model = order.model or (loaded.model is not None and not known.step_time)
        return loaded.source, dataclasses.replace(known, make_model=make_model if has_model else None)
    step_time, is_scripts_step = order.step_time, not (order.model or order.step_time)
    if loaded.model is None and is_scripts_step:
        step_time = loaded.step_seconds
    training = Training.of_fit(loaded.fit_options, loaded.fit_call)
    training = dataclasses.replace(training, epochs=order.epochs or training.epochs)
    settings = dataclasses.replace(order.settings, epochs=training.epochs, steps_per_epoch=training.steps_per_epoch)
    has_model = order.model or (loaded.model is not None and not step_time)
    request = Request(
        name=order.target,
        settings=settings,
        mode=Mode(order.mode),
        batch_size=order.batch_size,
        step_time=step_time,
        duration=order.duration,
        timeout=order.timeout,
        make_model=make_model if has_model else None,
        training=training,
        training_line=Line(*loaded.fit_call) if loaded.fit_call else None,
        training_number=loaded.number,
        rest_time=loaded.rest_seconds if is_scripts_step else 0.0,
        progress=True,
    )
    return loaded.source, request


@contextlib.contextmanager
def sharing_the_gpu() -> Iterator[None]:
    """Have a framework that starts inside the block take only the GPU memory that it uses."""
    with Patches() as patches:
        for name, value in _GPU_VARIABLES.items():
            patches.set_variable(name, value)
        yield


@contextlib.contextmanager
def fresh_process(
    order: Order, folder: Path, variables: Mapping[str, str], texts: Mapping[str, bytes]
) -> Iterator[Connection]:
    """Start a Python that loads the target from these texts, as the command did in that folder. The block ends it."""
    if "torch" in sys.modules:
        sys.modules["torch"].cuda.empty_cache()  # PyTorch keeps what the rehearsal's steps have freed.
    ours, theirs = multiprocessing.Pipe()
    with ours, theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, str(theirs.fileno())],
            cwd=folder,
            # With one seed for hashes, sets come in one order in both.
            env={"PYTHONHASHSEED": "0", **variables, **_GPU_VARIABLES, **current_guard().variables()},
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        theirs.close()
        try:
            with contextlib.suppress(OSError):  # If it has ended, the first question says so.
                ours.send((order, dict(texts)))
            yield ours
        finally:
            process.terminate()
            try:
                process.wait(_ENDING_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()


def serve() -> NoReturn:
    """Be the fresh process. It shares the command's guard, which holds back its writes."""
    exits.take_over_process()
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
    guards = contextlib.ExitStack()  # Never closed, as in the command.
    try:
        order, texts = connection.recv()
        keep_tensorflow_off_gpus()
        guard = guards.enter_context(guarding(joins=True))
        pin_sources(guard.patches, texts)
        _pin_configurations(texts)
        seeding = _seed_everything()
        answer_for_proof(*load(order), connection, functools.partial(_reseed, seeding))
    except BaseException as error:
        with contextlib.suppress(OSError):
            connection.send(explain(error))
    exits.end_process(0)


def _pin_configurations(texts: Mapping[str, bytes]) -> None:
    """Have the script read each configuration file that the patch edits from `texts`."""
    edited = {file: content for file, content in texts.items() if file.endswith(CONFIGURATIONS)}

    def open_file(original: Function, file: object, mode: str = "r", *args: object, **options: object) -> object:
        is_read = isinstance(file, str | os.PathLike) and set(mode) <= set("rbt")
        content = edited.get(os.path.realpath(str(file))) if is_read else None
        if content is None:
            return original(file, mode, *args, **options)
        return io.BytesIO(content) if "b" in mode else io.StringIO(content.decode(), newline=None)

    patches = Patches()  # Never closed.
    for name in ("builtins:open", "io:open") if edited else ():
        patches.wrap(name, open_file)


def _seed_everything() -> Patches:
    """Make a script that draws its data or its split at random draw the same in both processes, until closed."""
    patches, seeds = Patches(), itertools.count()

    def default_rng(original: Function, seed: object = None) -> object:
        return original(next(seeds) if seed is None else seed)

    def seed_torch(torch: ModuleType) -> None:
        torch.default_generator.manual_seed(0)

    def seed_tensorflow(_: ModuleType) -> None:
        patches.enter_context(seeding_eager_ops())

    random.seed(0)
    np.random.seed(0)
    patches.wrap("numpy.random:default_rng", default_rng)
    patches.when_imported("torch", seed_torch)
    patches.when_imported("tensorflow", seed_tensorflow)
    return patches


def _reseed(seeding: Patches) -> None:
    """Put the global generators in one state, and let new ones be random again."""
    seeding.close()
    random.seed(0)
    np.random.seed(0)
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(0)
