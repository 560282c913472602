"""The data of a run: encoded for a network, recorded in the run's folder, and held against that record later."""

import ast
import dataclasses

from dsource import DsourceError, Mode, elements, nest
from dsource.inputs import Inputs, Source, open_inputs
from dsource.inputs.sources import Delegate, declared_spec
from dsource.models.training.settings import RunData, StoredSpec
from dsource.nest import Specs
from dsource.sources.encoding import EncodableSource, Recorded, Scales
from dsource.sources.indexed import IndexedSource

_LISTED = 5


class EncodedData(Delegate):
    """Every mode of a table or of texts as rows of numbers, all scaled alike."""

    def __init__(self, plain: Source, training: EncodableSource, scales: Scales | None) -> None:
        self.plain, self.training = plain, training
        self.scales = scales or training.scales

    def choose(self, mode: Mode, batch_size: int | None) -> tuple[Source, Mode]:
        with open_inputs(self.plain, mode, batch_size) as inputs:
            if isinstance(inputs.source, EncodableSource):
                return inputs.source.encoded(self.scales), inputs.source_mode
            return inputs.source, inputs.source_mode


def for_network(source: Source, batch_size: int, earlier: RunData | None) -> Source:
    """Return the data as a network takes it. A table is scaled as it was in the `earlier` run, if there is one."""
    if earlier is not None and earlier.encoding is not None:
        from dsource.models.privacy.encoding import Encoding  # These import Keras, which other data does not need.
        from dsource.models.training.private_source import PrivateData

        return PrivateData(source, Encoding.from_config(earlier.encoding))
    if earlier is not None and isinstance(source, IndexedSource):
        source = source.as_recorded(_as_recorded(earlier))
    with open_inputs(source, Mode.TRAIN, batch_size) as inputs:
        training = inputs.source
    if not isinstance(training, EncodableSource) or not training.wants_encoding:
        return source
    if earlier is None:
        return EncodedData(source, training, None)
    return EncodedData(source, training, earlier.scales)


def recorded(data: RunData, source: Source, inputs: Inputs) -> RunData:
    """Return `data` with the shapes, classes and scales of `source`, whose train mode is open as `inputs`."""
    from dsource.models.training.private_source import PrivateData

    if isinstance(source, PrivateData):
        return dataclasses.replace(data, encoding=source.encoding.to_config())
    specs = _example_specs(inputs)
    if not isinstance(source, EncodedData):
        return dataclasses.replace(data, specs=specs)
    columns = elements.unpack(declared_spec(source.training, Mode.TRAIN))[0]
    return dataclasses.replace(data, specs=_by_name("column", columns) | specs, scales=source.scales)


def refuse_if_changed(earlier: RunData | None, now: RunData) -> None:
    """Raise an error that says how the shapes or classes differ from those that the run was trained on."""
    if earlier is None or not earlier.specs or not now.specs:
        return
    changes = [f"{name} is gone" for name in earlier.specs if name not in now.specs]
    for name, spec in now.specs.items():
        if name in earlier.specs:
            changes += _changes(name, earlier.specs[name], spec)
        else:
            changes.append(f"{name} is new")
    if changes:
        raise DsourceError(
            f"The data has changed since the run was trained: {'; '.join(changes[:_LISTED])}. "
            f"Give the data that it was trained on ({earlier.as_arguments()}), or start a new run."
        )


def _as_recorded(earlier: RunData) -> Recorded:
    columns, label = {}, earlier.specs.get("label")
    for name, spec in earlier.specs.items():
        role, _, key = name.partition(" ")
        if role == "column":
            columns[ast.literal_eval(key or "''")] = spec.class_names
    return Recorded(columns, earlier.scales, label.shape if label else None, label.class_names if label else None)


def _example_specs(inputs: Inputs) -> dict[str, StoredSpec]:
    """Return what the source or its pipeline states. Shapes that were only seen in a sample may differ next time."""
    specs, is_batched = declared_spec(inputs.source, inputs.source_mode), False
    if specs is None:
        specs, is_batched = inputs.loader.stated_spec(), inputs.is_batched
    if is_batched:
        specs = nest.map_structure(lambda spec: dataclasses.replace(spec, shape=spec.shape[1:]), specs)
    features, labels, _ = elements.unpack(specs)
    return _by_name("features", features) | _by_name("label", labels)


def _by_name(role: str, specs: Specs) -> dict[str, StoredSpec]:
    stored = {}
    for path, spec in nest.flatten_with_paths(specs):
        stored[" ".join([role, *map(repr, path)])] = StoredSpec(spec.shape, spec.class_names)
    return stored


def _changes(name: str, old: StoredSpec, new: StoredSpec) -> list[str]:
    before, after = old.class_names or (), new.class_names or ()
    if before != after:
        ways = []
        for verb, names, others in (("gained", after, set(before)), ("lost", before, set(after))):
            changed = [repr(one) for one in names if one not in others]
            if changed:
                ways.append(f"{verb} {', '.join(changed[:_LISTED])}")
        how = " and ".join(ways) or "in another order"
        return [f"{name} had {len(before):,} classes and now has {len(after):,} ({how})"]
    sizes = zip(old.shape, new.shape, strict=False)
    if len(old.shape) != len(new.shape) or any(None not in pair and pair[0] != pair[1] for pair in sizes):
        return [f"the shape of {name} was {old.shape} and is now {new.shape}"]
    return []
