"""`check`: open each mode, watch its epochs, and run every check over the evidence."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from dsource.elements import is_a, is_tf_dataset
from dsource.errors import DsourceError
from dsource.inputs import Source, as_source, checked_batch_size
from dsource.machine import memory_limit
from dsource.pipeline.tfdata.hooks import watch_call_sites
from dsource.profiling.audit.checks.target_leak import copied_tokens
from dsource.profiling.audit.checks.target_shape import in_calls
from dsource.profiling.audit.epoch import EpochReader
from dsource.profiling.audit.evidence import Evidence, Training, open_evidence
from dsource.profiling.audit.registry import CHECKS, GRAPH_CHECKS, CannotTell, Outcome
from dsource.profiling.audit.verdict import Verdict
from dsource.profiling.audit.watch import Watched
from dsource.profiling.render.audit import audit_text
from dsource.profiling.results import Audit
from dsource.reading import DEFAULT_TIMEOUT
from dsource.units import to_seconds

if TYPE_CHECKING:
    import keras

MAX_EXAMPLES, DURATION = 200_000, 10.0
# For the caches, buffers and batches of all modes together.
_MOST_BYTES = 2 * 10**9


def check(
    data: object,
    *,
    batch_size: int | None = None,
    validation_data: object = None,
    model: "keras.Model | None" = None,
    ignore: Iterable[str] = (),
    strict: bool = False,
    max_examples: int = MAX_EXAMPLES,
    duration: float | str = DURATION,
    timeout: float | str = DEFAULT_TIMEOUT,
    progress: bool = False,
) -> Audit:
    """Find data that is silently wrong, from the graph of stages and two epochs of each mode.

    Args:
        data: A DataSource, a data set, or a function that builds one. A bare data set is the train mode.
        batch_size: For a source, 32 by default. A bare data set keeps its own batches.
        validation_data: The eval mode, for data that has none of its own.
        model: The Keras model that takes the data, for the checks that compare the two. It is left as it is.
        ignore: The codes of checks to leave out.
        strict: Whether a suspicion, and not only a finding, makes the audit count as `failed`.
        max_examples: The most to read in one epoch.
        duration: The longest to read one epoch, in seconds or as text such as `2m`.
        timeout: The longest to wait for one batch.
    """
    if model is not None and not is_a(model, "keras", "Model"):
        raise DsourceError(f"model must be a Keras model, not a {type(model).__name__}. Leave it out for any other.")
    batch_size = checked_batch_size(batch_size)
    options = Options(known_codes(ignore), max_examples, duration, timeout, progress, strict)
    training = Training(model)
    with training.watched.listening():
        with watch_call_sites():
            source = as_source(data, validation_data=validation_data)
        return audit([Loop(source, training, batch_size)], getattr(data, "__name__", type(data).__name__), options)


def assert_sound(data: object, **options: Any) -> Audit:
    """Run `check` for a test suite, and raise AssertionError with the whole report if the audit has failed."""
    __tracebackhide__ = True
    result = check(data, **options)
    if result.failed:
        raise AssertionError(audit_text(result))
    return result


@dataclasses.dataclass(frozen=True)
class Options:
    ignore: tuple[str, ...]
    max_examples: int
    duration: float | str
    timeout: float | str
    progress: bool
    strict: bool


def known_codes(codes: Iterable[str]) -> tuple[str, ...]:
    asked = [codes] if isinstance(codes, str) else list(codes)
    for code in asked:
        if code not in CHECKS:
            raise DsourceError(f"There is no check called {code!r}. The codes are: {', '.join(CHECKS)}.")
    return tuple(code for code in CHECKS if code in asked)


@dataclasses.dataclass(frozen=True)
class Loop:
    """Data, and the training that takes it."""

    source: Source
    training: Training
    batch_size: int | None


def audit(loops: Sequence[Loop], target: str, options: Options) -> Audit:
    """Check the data of each loop in turn, and return one report."""
    if isinstance(options.max_examples, bool) or not isinstance(options.max_examples, int) or options.max_examples < 1:
        raise DsourceError(f"max_examples must be a positive whole number, not {options.max_examples!r}.")
    duration, timeout = to_seconds(options.duration), to_seconds(options.timeout)
    allowance = min(_MOST_BYTES, memory_limit()[0] // 8)
    verdict = Verdict(has_several_loops=len(loops) > 1)
    with tqdm(unit=" examples", unit_scale=True, leave=False, disable=None if options.progress else True) as bar:
        for loop in loops:
            reader = EpochReader(options.max_examples, duration, allowance, bar.update)
            with open_evidence(loop.source, loop.batch_size, timeout, reader, loop.training) as evidence:
                evidence.watch(lambda mode: bar.set_description(f"Reading {mode}"))
                outcomes = {}
                for code in CHECKS:
                    if code not in options.ignore:
                        bar.set_description(f"Checking {code}")
                        outcomes[code] = _outcomes(code, evidence)
                verdict.add(evidence, outcomes)
    return verdict.report(target, ignored=options.ignore, strict=options.strict)


def audit_losses(watched: Watched, target: str, options: Options) -> Audit:
    """Check only what reached the losses, for a script whose loop makes its batches itself."""
    outcomes: dict[str, list[Outcome]] = {code: [CannotTell("the loop has no loader to read")] for code in CHECKS}
    outcomes["target-shape"] = list(in_calls(watched.losses, list(watched.losses.calls)))
    for tokens in watched.losses.tokens[:1]:
        outcomes["target-leak"] = list(copied_tokens(tokens))
    verdict = Verdict(has_several_loops=False)
    verdict.add(None, {code: found for code, found in outcomes.items() if code not in options.ignore})
    return verdict.report(target, ignored=options.ignore, strict=options.strict)


def _outcomes(code: str, evidence: Evidence) -> list[Outcome]:
    outcomes = list(CHECKS[code](evidence))
    hides_stages = is_tf_dataset(getattr(evidence.train.root.dataset, "original", None))
    if hides_stages and code in GRAPH_CHECKS and not outcomes:
        return [CannotTell("the pipeline's stages cannot be seen on this version of TensorFlow")]
    return outcomes
