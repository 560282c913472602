"""Letting a script really train, under the guard, for as long as its rehearsal wants."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from dataclasses import replace

from dsource import elements
from dsource.cli.guard import exits
from dsource.cli.guard.network import Attempt
from dsource.cli.guard.protection import LEVEL_VARIABLE, Guard, current_guard
from dsource.cli.scripts import children, log
from dsource.cli.scripts.kernel import KernelState, hook_earlier_cells
from dsource.cli.scripts.loading import cannot_follow, never_trained, start_guard
from dsource.cli.scripts.rewriting import rewrite_imports
from dsource.cli.scripts.running import Run
from dsource.cli.scripts.stops import Stop, refuse_keras_2, watch_for_training
from dsource.errors import DsourceError
from dsource.explain import explain, printable, quote_line
from dsource.inputs import open_inputs
from dsource.launchers import job_member
from dsource.patches import Patches
from dsource.pipeline.python.stacks import Workers, stacks_here
from dsource.profiling.rehearsal.endings import Ending
from dsource.profiling.rehearsal.outcome import Outcome
from dsource.profiling.rehearsal.pacing import Plan
from dsource.profiling.rehearsal.rehearsal import Rehearsal
from dsource.profiling.rehearsal.watching import watching
from dsource.units import format_ms
from dsource.usercode import user_line

_HALTING_SECONDS = 2.0
NOT_REHEARSED = (
    "The script was stopped at its first step, since native code could overwrite your files on this system. To let it "
    f"train all the same, work on a copy of your project and set {LEVEL_VARIABLE}=python."
)


def rehearse(
    target: str, script: Callable[[], None], plan: Plan, on_loader: Callable[[object], None] | None
) -> Outcome:
    """Return what the script's rehearsal has found. It has at least one fit. `on_loader` hears of each loader."""
    guard = current_guard()
    start_guard(guard)
    plan = replace(plan, has_ranks=job_member() is not None)
    if not guard.allows_training:
        plan = replace(plan, stops_at_step_of=0)
    host = _Host(guard, script, replace(plan, stops_after_first=bool(guard.cell)), on_loader)
    rehearsal, what_it_did = host.rehearsal, "ended"
    try:
        host.run_script()
    except SystemExit as error:
        what_it_did = f"called sys.exit({error.code!r})"
    except Exception as error:
        rehearsal.ending = Ending("failed", error=error)
    guard.begin_training()
    guard.read_data_from_now_on()
    if host.stops:
        raise cannot_follow(target, host.stops[0])
    outcome, ending = Outcome(rehearsal), rehearsal.ending
    if ending and ending.reason == "stalled":
        raise DsourceError(f"{target} {host.stall}")
    if ending and ending.reason == "abandoned":
        raise DsourceError(f"{target} {_describe_abandoned(ending)}")
    if ending and ending.error:
        rehearsal.ending = replace(ending, detail=guard.cause_of(ending.error))
        is_of_use = bool(outcome.fits) and (plan.only_data or outcome.is_timed(outcome.costliest))
        is_own_fault = (
            not (plan.only_data or rehearsal.has_meddled or rehearsal.ending.detail) and rehearsal.was_inside_training
        )
        if not is_of_use or is_own_fault:
            message = "\n".join(filter(None, [explain(ending.error), rehearsal.ending.detail]))
            raise DsourceError(message + log.end_of(host.log)) from ending.error
    if not outcome.fits and ending and ending.reason == "network":
        raise DsourceError(f"{ending.detail}.\n{quote_line(*ending.line) if ending.line else ''}".rstrip())
    if not outcome.fits:
        reason = never_trained(target, f"{what_it_did} without calling Model.fit or training in a loop")
        raise DsourceError(f"{reason}{log.end_of(host.log)}")
    return outcome


def _describe_abandoned(ending: Ending) -> str:
    where = f" It waited at\n{quote_line(*ending.line)}" if ending.line else ""
    return f"waited in vain for the other ranks.{where}\nLook at their output. If they are only slow, raise --timeout."


class _Host:
    """Runs the script for a rehearsal, and joins that to the guard."""

    def __init__(
        self, guard: Guard, script: Callable[[], None], plan: Plan, on_loader: Callable[[object], None] | None
    ) -> None:
        self.rehearsal = Rehearsal(plan, self)
        self.stops: list[Stop] = []  # where it trains in a way that cannot be followed
        self.stall = ""
        self.log = guard.scratch.temporary / f"output-{os.getpid()}.log"
        self._guard, self._script, self._on_loader = guard, script, on_loader
        self._run = Run.of(self._start_and_run, guard)
        self._loaders: dict[int, object] = {}
        self._latest_loader: object = None
        self._workers: Workers | None = None  # to name the line at which one is stuck
        self._kernel = guard.cell and KernelState(guard.cell.namespace, guard.cell.source)
        self._pid = os.getpid()

    def run_script(self) -> None:
        guard, run = self._guard, self._run
        run.on_wake_up = functools.partial(children.look_for_training, guard.scratch, run, self.stops)
        run.on_interrupt = functools.partial(self.rehearsal.end, Ending("enough"))
        with contextlib.ExitStack() as stack:
            patches = stack.enter_context(contextlib.closing(Patches()))
            if guard.cell and self._kernel:
                guard.patches.callback(self._kernel.put_back)
                hook_earlier_cells(guard.cell.namespace, patches)
            else:
                patches.set_variable("MPLBACKEND", "agg")  # `plt.show()` must not wait for a window to be closed.
            if not guard.shows_output:
                stack.enter_context(log.logging_to(self.log, takes_descriptors=not guard.cell))
            rewrite_imports(patches)
            refuse_keras_2(patches, self._on_stop)
            self._workers = stack.enter_context(contextlib.closing(Workers()))
            self._stop_forks_that_train(patches)
            guard.network.is_making_batch = stack.enter_context(watching(self.rehearsal))
            guard.network.may_have_saved = self.rehearsal.may_have_saved
            guard.network.on_refusal = self._on_refusal
            run.until_done_or_suspended()

    # What the rehearsal asks of its host.

    def before_training(self, weights: object, *, is_outermost: bool) -> None:
        if self._kernel:
            self._kernel.note(weights, is_outermost=is_outermost)

    def before_reading(self, data: object) -> None:
        self._latest_loader = data
        if self._on_loader and id(data) not in self._loaders and os.getpid() == self._pid:
            self._loaders[id(data)] = data
            self._on_loader(data)

    def begin_training(self) -> None:
        self._guard.begin_training()

    def later_code(self) -> str:
        notebooks = sys.modules.get("dsource.cli.scripts.notebooks")
        return notebooks.later_code() if notebooks else ""

    def suspend(self) -> None:
        ending = self.rehearsal.ending
        is_stall = ending is not None and ending.reason in ("stalled", "abandoned") and not self.stall
        if ending and is_stall:
            self.stall = self._describe_stall() if ending.reason == "stalled" else _describe_abandoned(ending)
        self._run.suspend()
        # A thread that waits inside TensorFlow never comes back to Python.
        if is_stall and not self._guard.cell and not self._run.has_halted.wait(_HALTING_SECONDS):
            exits.end_process(exits.COULD_NOT_RUN, printable(f"Error: The script {self.stall}", keep="\n"))

    def _start_and_run(self) -> None:
        self.rehearsal.start()
        self._script()

    def _on_stop(self, stop: Stop) -> None:
        if os.getpid() != self._pid:
            children.report_training(self._guard.scratch, self._pid, stop)
            return
        self.stops.append(stop)
        self.rehearsal.end(Ending("enough"))

    def _on_refusal(self, attempt: Attempt) -> None:
        self._guard.network.reported = len(self._guard.network.refused)
        line = attempt.line or user_line(sys._current_frames().get(self.rehearsal.thread))
        self.rehearsal.end(Ending("network", line, detail=str(attempt)))

    def _stop_forks_that_train(self, patches: Patches) -> None:
        def in_child() -> None:
            if patches.is_open and not self.rehearsal.is_over:
                self.rehearsal.is_over = True
                if not self._guard.scratch.knows("training"):
                    watch_for_training(Patches(), self._on_stop)

        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=in_child)

    def _describe_stall(self) -> str:
        where = ""
        stacks = [*(self._workers.stacks(1.0) if self._workers else ()), *stacks_here({self.rehearsal.thread})]
        stuck = next((stack.user_line for stack in stacks if stack.user_line), None)
        if elements.is_tf_dataset(self._latest_loader) and not stuck:
            with contextlib.suppress(Exception), open_inputs(self._latest_loader) as inputs:
                where = " " + inputs.loader.diagnose_stall()
        elif stuck:
            where = f" The loader is at\n{quote_line(*stuck)}"
        assert self.rehearsal.ending
        if self.rehearsal.ending.line:
            where += f"\nYour code is waiting at\n{quote_line(*self.rehearsal.ending.line)}"
        waited = format_ms(self.rehearsal.plan.timeout * 1000)
        return f"got no batch for {waited}.{where}\nIf the pipeline is only slow, raise --timeout."
