"""Running the user's scripts, files, modules and functions as Python itself would."""

import contextlib
import contextvars
import functools
import importlib
import importlib.util
import inspect
import multiprocessing
import os
import runpy
import sys
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import ModuleType

from dsource.cli.guard.protection import Guard, current_guard
from dsource.cli.scripts import children
from dsource.cli.scripts.rewriting import compile_script, read_source
from dsource.cli.scripts.running import Run
from dsource.cli.scripts.stops import Stop, watch_for_training
from dsource.errors import DsourceError
from dsource.patches import Function, Patches

# The target that `-m MODULE` stands for starts so.
MODULE_PREFIX = "-m "
# How long a thread may take to reach `fit` after the script's last line. One that only lingers never will.
_THREAD_SECONDS = 15
_running = contextvars.ContextVar("running", default=False)


def is_notebook(path: str | Path) -> bool:
    return Path(path).suffix.lower() == ".ipynb"


def script_named(target: str, script_args: tuple[str, ...]) -> Callable[[], None] | None:
    """Return a function that runs the target as Python or Jupyter would, or None if it is no script."""
    guard, path = current_guard(), Path(target).expanduser()
    if guard.cell:
        return guard.cell.run
    if target.startswith(MODULE_PREFIX):
        guard.argv = ["-m", *script_args]
        return functools.partial(_run_module, target.removeprefix(MODULE_PREFIX), guard.argv)
    if (path.suffix == ".py" or is_notebook(path)) and path.is_file():
        guard.argv = [str(path), *script_args]
        return functools.partial(_run_as_main, path.resolve(), guard.argv)
    return None


def run_to_fit(target: str, script: Callable[[], None]) -> Stop:
    """Run a script up to its first call of `fit`."""
    start_guard(current_guard())
    ending = "ended"
    try:
        stop = _until_training(script)
    except SystemExit as error:
        stop, ending = None, f"called sys.exit({error.code!r})"
    if not isinstance(stop, Stop):
        raise never_trained(target, f"{ending} without calling Model.fit")
    if stop.problem:
        raise cannot_follow(target, stop)
    return stop


def never_trained(target: str, what_it_did: str) -> DsourceError:
    if current_guard().cell:
        return DsourceError(f"The cell {what_it_did}. Put %%dsource on the cell that trains.")
    return DsourceError(
        f"{target} {what_it_did}. If it needs arguments, put them after `--`. Otherwise name its data as "
        f"{_as_holder(target)}:NAME or package.module:NAME (a DataSource, a Dataset, a PyDataset or a function that "
        "returns one), or give a data file or folder, tfds:NAME or demo."
    )


def cannot_follow(target: str, stop: Stop) -> DsourceError:
    if current_guard().cell:
        return DsourceError(f"The cell {stop.problem}{stop.quote()}\nGive its data to dsource.profiling instead.")
    return DsourceError(f"{target} {stop.problem}{stop.quote()}\nName its data instead, as {_as_holder(target)}:NAME.")


def start_guard(guard: Guard) -> None:
    """Protect the user's files from here on, also from the Pythons that their code starts."""
    if not guard.level:
        guard.protect()
        children.follow_children(guard.patches, guard.scratch)


def load_object(reference: str, script_args: tuple[str, ...] | None = None) -> object:
    """Return the object that `file.py:name` or `package.module:name` stands for. The name may be dotted.

    The target gives `script_args`. Any other file leaves the target its arguments and its working folder.
    """
    place, _, name = reference.rpartition(":")
    if not place or not name:
        raise DsourceError(f"{reference!r} names no object. Write it as file.py:name or package.module:name.")
    guard = current_guard()
    argv, folder = [place, *(script_args or ())], Path.cwd()
    if script_args is not None:
        guard.argv = argv
    if is_notebook(place):
        module_name, start_import = _notebook_importer(guard.folder / place, place, argv)
    elif place.endswith(".py"):
        module_name, start_import = _file_importer(guard.folder / place, place)
    else:
        module_name, start_import = place, _module_importer(place, guard.folder)

    def run() -> None:
        sys.argv = argv
        start_import()

    with exits_refused(place):
        stop = _until_training(run)
    if script_args is None:
        sys.argv = guard.argv or argv
        os.chdir(folder)
    module = sys.modules.get(module_name)
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        if isinstance(stop, Stop):
            raise DsourceError(
                f"{place} starts to train before it defines {name!r}, and is stopped there.{stop.quote()}\n"
                'Define it earlier, or move the training under `if __name__ == "__main__":`.'
            ) from None
        raise DsourceError(f"{place} has no {name!r}. {_list_definitions(module)}") from None


def stopping_at_fit(function: Function, reference: str, use_fit: Callable[[Stop], object]) -> Function:
    """Wrap a function that builds data or a model. If it calls `fit`, the wrapper returns `use_fit` of that call.

    Its first call with given arguments is the user's own preparation, which may download and write files.
    """
    if inspect.isgeneratorfunction(function):
        return function
    guard = current_guard()
    stops: dict[str, Stop | None] = {}

    def call(*args: object, **kwargs: object) -> object:
        key = repr((args, kwargs))
        if key not in stops and guard.patches.is_open:
            outcome = _until_training(functools.partial(function, *args, **kwargs))
            guard.end_start_up()
            if not isinstance(outcome, Stop):
                stops[key] = None
                return outcome
            stops[key] = outcome
        stop = stops.get(key)
        if stop is None:
            return function(*args, **kwargs)
        if stop.problem:
            raise DsourceError(f"{reference} {stop.problem}{stop.quote()}\nName something that does not train.")
        return use_fit(stop)

    functools.update_wrapper(call, getattr(function, "func", function), updated=())
    vars(call)["__wrapped__"] = function
    return call


@contextlib.contextmanager
def exits_refused(who: str) -> Iterator[None]:
    """Turn the user's `sys.exit` into an error, so that it does not pass for dsource's own exit status."""
    try:
        yield
    except SystemExit as stop:
        raise DsourceError(
            f"{who} called sys.exit({stop.code!r}) while it was being loaded. If it needs arguments, put them after "
            '`--`. Otherwise move that call under `if __name__ == "__main__":`.'
        ) from stop


def _until_training(function: Callable[[], object]) -> object:
    """Return what `function` returns or, if it starts to train, the `Stop` at which it now stays."""
    guard = current_guard()
    if _running.get():
        return function()
    if guard.only_looks:
        start_guard(guard)
    stops: list[Stop] = []
    pid, others = os.getpid(), set(threading.enumerate()) - {threading.current_thread()}

    def on_stop(stop: Stop) -> None:
        if os.getpid() != pid:
            children.report_training(guard.scratch, pid, stop)
        if threading.current_thread() not in others:
            stops.append(stop)
            run.suspend()

    def call() -> object:
        _running.set(True)
        return function()

    run = Run.of(call, guard)
    run.on_wake_up = functools.partial(children.look_for_training, guard.scratch, run, stops)
    with contextlib.closing(Patches()) as traps:
        watch_for_training(traps, on_stop)
        result = run.until_done_or_suspended()
    if not stops:
        return result
    guard.begin_training()
    guard.read_data_from_now_on()
    return stops[0]


def _as_holder(target: str) -> str:
    return target.removeprefix(MODULE_PREFIX)


def _run_module(name: str, argv: list[str]) -> None:
    with _as_main(Path.cwd(), argv):
        with _missing_module_explained(name):
            if importlib.util.find_spec(name) is None:
                raise ModuleNotFoundError(name=name)
        runpy._run_module_as_main(name)  # type: ignore[attr-defined]


def _run_as_main(path: Path, argv: list[str]) -> None:
    with _as_main(path.parent, argv) as module:
        if is_notebook(path):
            from dsource.cli.scripts.notebooks import run_cells

            # A second name, under which `file.ipynb:NAME` finds it once another file has become `__main__`.
            sys.modules[_notebook_module(path)] = module
            current_guard().patches.callback(sys.modules.pop, _notebook_module(path), None)
            run_cells(path, module, current_guard().patches)
        else:
            module.__file__ = str(path)
            exec(compile_script(read_source(str(path)), str(path)), vars(module))


@contextlib.contextmanager
def _as_main(folder: Path, argv: list[str]) -> Iterator[ModuleType]:
    """Give a new `__main__`, and afterwards wait for its threads and processes, which may be about to train."""
    module = ModuleType("__main__")
    _allow_imports_from(folder)
    # These stay, since the script's functions are called, and pickled for workers, afterwards.
    sys.argv, sys.modules["__main__"] = argv, module
    earlier = set(threading.enumerate())
    yield module
    deadline = time.monotonic() + _THREAD_SECONDS
    workers: list[threading.Thread | BaseProcess] = [*threading.enumerate(), *multiprocessing.active_children()]
    for worker in workers:
        if worker not in earlier and not worker.daemon:
            worker.join(max(0, deadline - time.monotonic()))


def _file_importer(path: Path, typed: str) -> tuple[str, Callable[[], None]]:
    """Return the name that the file has as a module, and a function that imports it unless it has run already."""
    if not path.is_file():
        raise DsourceError(f"There is no file {typed}. Check the path.")
    path = path.resolve()
    # Under its own name where that is free, so that a neighbour that imports it gets the same module.
    name = path.stem
    if getattr(sys.modules["__main__"], "__file__", None) == str(path):
        name = "__main__"
    while name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(path):
        name += "_"

    def import_file() -> None:
        _allow_imports_from(path.parent)
        if name in sys.modules:
            return
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise

    return name, import_file


def _notebook_importer(path: Path, typed: str, argv: list[str]) -> tuple[str, Callable[[], None]]:
    if not path.is_file():
        raise DsourceError(f"There is no file {typed}. Check the path.")
    path = path.resolve()

    def run_once() -> None:
        if _notebook_module(path) not in sys.modules:
            _run_as_main(path, argv)

    return _notebook_module(path), run_once


def _notebook_module(path: Path) -> str:
    return "notebook_" + os.fsencode(path).hex()


def _module_importer(name: str, folder: Path) -> Callable[[], None]:
    if not all(part.isidentifier() for part in name.split(".")):
        raise DsourceError(f"{name!r} is neither a .py file nor the name of a module. Check the path.")

    def import_module() -> None:
        _allow_imports_from(folder)
        with _missing_module_explained(name):
            importlib.import_module(name)

    return import_module


@contextlib.contextmanager
def _missing_module_explained(name: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name is None or not f"{name}.".startswith(f"{error.name}."):
            raise
        raise DsourceError(f"There is no module {name}. Check its name, or give the path of its file.") from None


def _allow_imports_from(folder: Path) -> None:
    """Keep the folder on the path, since a function may import its neighbours when it is called."""
    if sys.path[:1] != [str(folder)]:
        sys.path.insert(0, str(folder))
    importlib.invalidate_caches()


def _list_definitions(module: ModuleType | None) -> str:
    names = []
    for name, value in vars(module).items():
        is_imported = inspect.ismodule(value) or (callable(value) and inspect.getmodule(value) is not module)
        if not name.startswith("_") and not is_imported and name not in ("In", "Out"):
            names.append(name)
    if not names:
        return "It defines nothing when it is imported."
    return f"It defines: {', '.join(names[:20])}."
