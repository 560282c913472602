"""Sounds of several sample rates that nothing resamples, so that some play too slowly or too fast."""

from collections import Counter

import numpy as np

from dsource import elements, nest
from dsource.profiling.audit.by_index import allowed_to_fail
from dsource.profiling.audit.evidence import Evidence, ModeData
from dsource.profiling.audit.holdings import Holdings
from dsource.profiling.audit.lines import line_like
from dsource.profiling.audit.registry import APPLIED, CannotTell, Fault, Outcomes, Suspicion, check, listed
from dsource.profiling.audit.sounds import Sounds
from dsource.reading import LimitedPass

_FIX = (
    "Resample each file to one rate as it is read, as with `scipy.signal.resample_poly(samples, 16000, rate)`, or "
    "convert the files once."
)
_MOST_FILES, _SECONDS = 500, 3.0


@check("mixed-sample-rates")
def mixed_sample_rates(evidence: Evidence) -> Outcomes:
    yield from _in_graphs(evidence)
    watched = evidence.training.watched
    sounds = watched.sounds
    readers = [data for data in evidence.labelled if getattr(watched.trial_of(data.by_index), "decodes_sounds", False)]
    for data in readers:
        _read_some(data)
    rates = sum(sounds.rates.values(), Counter())
    if rates:
        yield APPLIED
    if len(rates) < 2:
        return
    line = max(sounds.rates, key=lambda line: len(sounds.rates[line]))
    message = f"The sounds that were read have several rates: {_shares(rates)}."
    heeded = [_heeds_the_rate(data, sounds) for data in readers if all(map(sounds.can_double, sounds.rates))]
    if heeded and not any(heeded) and None not in heeded:
        yield Fault(f"{message} An example stays the same whatever its file's rate is.", _FIX, line=line)
    elif all(map(sounds.is_rate_dropped, sounds.rates)):
        kind = Fault if len(sounds.rates[line]) > 1 else Suspicion  # Each line may know the one rate that it reads.
        yield kind(f"{message} The code that reads them drops the rate.", _FIX, line=line)
    elif heeded and all(heeded):
        return
    elif False in heeded or not line_like(evidence.train, r"resampl|interp|decimate"):
        yield Suspicion(f"{message} Nothing seems to resample them all.", _FIX, line=line)
    else:
        yield CannotTell("the sounds have several rates, and the code that resamples them could not be tried")


def _in_graphs(evidence: Evidence) -> Outcomes:
    """Train and eval count together, since each may have one rate of its own."""
    rates: Counter[int] = Counter()
    culprit = None
    for data in evidence.labelled:
        if not data.pipeline.shows_stages:
            continue
        from dsource.profiling.audit.tfdata.sounds import decoding_stage, rates_of_files

        decoder, heeds_the_rate = decoding_stage(data.root) or (None, False)
        if decoder is None:
            continue
        yield APPLIED
        if heeds_the_rate:
            continue
        found = rates_of_files(decoder)
        if not found:
            yield CannotTell("the names of the sound files are made in the pipeline, so their rates are unknown")
        rates += found
        culprit = culprit or (decoder, data.mode)
    if culprit and len(rates) > 1:
        message = f"The sound files have several rates: {_shares(rates)}. The pipeline drops the rate that it decodes."
        yield Fault(message, _FIX, *culprit)


def _read_some(data: ModeData) -> None:
    """Read examples from all over the data in this process, since the decoders of worker processes are not seen."""
    by_index = data.by_index
    assert by_index
    indices = np.random.default_rng(0).permutation(min(by_index.length, 10**6))[:_MOST_FILES].tolist()
    holdings = Holdings(by_index.holder)
    with allowed_to_fail():
        data.inputs.run(lambda: sum(len(by_index.read([index])) for index in LimitedPass(indices, seconds=_SECONDS)))
    holdings.restore()


def _heeds_the_rate(data: ModeData, sounds: Sounds) -> bool | None:
    """Return whether an example changes when its file claims another rate. None if it changes anyway."""
    by_index = data.by_index
    assert by_index
    holdings = Holdings(by_index.holder)

    def largest_array() -> np.ndarray:
        """The rate itself may be handed on beside it."""
        try:
            return max(nest.flatten(elements.to_numpy(tuple(by_index.read([0])))), key=np.size).copy()
        finally:
            holdings.restore()

    def compare() -> bool | None:
        before = largest_array()
        if not np.array_equal(before, largest_array()):
            return None
        with sounds.doubling_rates():
            return not np.array_equal(before, largest_array())

    with allowed_to_fail():
        return data.inputs.run(compare)
    return None


def _shares(rates: Counter[int]) -> str:
    return listed(f"about {count / rates.total():.0%} at {rate:,} Hz" for rate, count in rates.most_common())
