"""RGB in one mode and BGR in another."""

import numpy as np

from dsource.profiling.audit import pixels
from dsource.profiling.audit.epoch import path_name
from dsource.profiling.audit.evidence import Evidence
from dsource.profiling.audit.lines import line_like
from dsource.profiling.audit.registry import APPLIED, CannotTell, Outcomes, Suspicion, check
from dsource.profiling.reports.record import Picture

_LEAST_EXAMPLES, _MOST_EXAMPLES = 20, 1024
_STANDARD_ERRORS, _LEAST_EFFECT = 4.0, 0.2
_REVERSES = (r"BGR|(\.\.\.|:, :), ::-1|\[2, 1, 0\]|reverse\(", r"cv2?\.im(read|decode)")


@check("channel-order")
def channel_order(evidence: Evidence) -> Outcomes:
    train = evidence.train
    if train.epochs and not any(pictures.shape[-1] == 3 for pictures in train.sample.input_pictures.values()):
        return
    if evidence.incomparable:
        yield CannotTell(evidence.incomparable)
        return
    for path, ours in train.sample.input_pictures.items():
        for data in evidence.read[1:]:
            theirs = data.sample.pictures.get(path)
            if theirs is None or not ours.shape[-1] == theirs.shape[-1] == 3:
                continue
            if min(len(ours), len(theirs)) < _LEAST_EXAMPLES:
                yield CannotTell("there are too few pictures to compare their colours")
                continue
            leans = _leans(ours), _leans(theirs)
            is_clear = _is_clear(leans[0]) & _is_clear(leans[1])
            if not is_clear.any():
                yield CannotTell("the pictures' first and last channels are too alike to tell apart")
                continue
            yield APPLIED
            ratios = leans[1].mean(axis=0)[is_clear] / leans[0].mean(axis=0)[is_clear]
            # Other scenes may lean the other way, but not by the same amount in every respect.
            if np.all(ratios < 0) and np.any((ratios > -1.6) & (ratios < -1 / 1.6)):
                yield Suspicion(
                    f"The channels of {path_name(path)} have the means {_means(ours)} in train, but {_means(theirs)} "
                    f"in {data.mode}. The two modes agree better with the first and the last swapped.",
                    "Use one order in every mode. OpenCV reads BGR, where Pillow and TensorFlow read RGB: add "
                    "`cv2.cvtColor(image, cv2.COLOR_BGR2RGB)`.",
                    data.root,
                    data.mode,
                    line_like(data, *_REVERSES) or line_like(train, *_REVERSES),
                    Picture(
                        caption=f"Train, {data.mode}, and {data.mode} with its channels reversed, all drawn as RGB.",
                        png=pixels.contact_sheet([ours[:8], theirs[:8], theirs[:8, ..., ::-1]]),
                    ),
                )
                break


def _leans(pictures: np.ndarray) -> np.ndarray:
    """Return measures of each picture that change their sign when its first and last channels are swapped."""
    values = pixels.finite(pictures[:: -(-len(pictures) // _MOST_EXAMPLES)])
    first, middle, last = (values[..., channel].reshape(len(values), -1) for channel in range(3))
    likeness = np.sum((pixels.unit_rows(first) - pixels.unit_rows(last)) * pixels.unit_rows(middle), axis=1)
    brightness, contrast = first.mean(axis=1) - last.mean(axis=1), first.std(axis=1) - last.std(axis=1)
    scale = max(float(values.std()), 1e-20)
    return np.stack([brightness / scale, contrast / scale, likeness], axis=1)


def _is_clear(leans: np.ndarray) -> np.ndarray:
    """Return for each measure whether its mean is clearly not zero."""
    needed = max(_LEAST_EFFECT, _STANDARD_ERRORS / np.sqrt(len(leans)))
    return np.abs(leans.mean(axis=0)) > np.maximum(needed * leans.std(axis=0), 0.005)


def _means(pictures: np.ndarray) -> str:
    return ", ".join(f"{pixels.finite(pictures[..., channel]).mean():.3g}" for channel in range(3))
