"""What a ready-made source has decided from its examples, by which one could change how the others are read."""

import numpy as np

from dsource import Mode, elements, nest
from dsource.sources.encoding import EncodableSource
from dsource.sources.indexed import IndexedSource, RowSource

_CHANGE_EVERY_EXAMPLE = {"sample_rate", "seconds", "bit_depth", "max_boxes", "image_size", "channels"}
_READ_AT_ONCE = 1024


def choice_by_data(source: object, *, has_groups: bool) -> str | None:
    """Return such a choice and how to avoid it, as a message, or None if there is none."""
    if not isinstance(source, IndexedSource):
        return None
    layout, name = source.layout, type(source).__name__
    if isinstance(source, EncodableSource) and not set(layout.features.values()) <= {"picture", "text"}:
        return (
            f"{name} takes kinds, categories and means from all its rows, so no guarantee could hold. Train with "
            "`dsource train FILE --epsilon E`, which encodes a table privately, or pass arrays of your own."
        )
    chosen = " and ".join(sorted(_CHANGE_EVERY_EXAMPLE.intersection(layout.chosen_by_data)))
    if chosen:
        return (
            f"{name} chose {chosen} from the training files, so one file could change every example "
            f"and no guarantee could hold. Set {chosen} yourself."
        )
    if _numbers_classes_it_finds(source) and (has_groups or layout.task != "classes" or _has_lone_class(source)):
        return (
            f"{name} numbers the classes that it finds, and one may have a single member, who would then change the "
            "others' labels. Give it class_names, which count as public."
        )
    return None


def _numbers_classes_it_finds(source: IndexedSource) -> bool:
    labels = nest.flatten(elements.unpack(source.example_spec)[1])
    numbered = [pair for spec in labels for pair in enumerate(spec.class_names or ())]
    return "class_names" in source.layout.chosen_by_data and any(name != str(number) for number, name in numbered)


def _has_lone_class(source: IndexedSource) -> bool:
    """Without one, no single example decides which classes there are."""
    rows = np.arange(source.get_epoch_length(Mode.TRAIN))
    if isinstance(source, RowSource):
        labels = source._read_labels(source._rows["train"].astype(np.intp))
    else:
        parts = np.split(rows, range(_READ_AT_ONCE, len(rows), _READ_AT_ONCE))
        labels = np.concatenate([source.get_examples(Mode.TRAIN, part.tolist())[1] for part in parts])
    return bool((np.unique(labels, axis=0, return_counts=True)[1] == 1).any())
