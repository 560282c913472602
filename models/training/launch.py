"""One run of `dsource train`, in the order that a backend needs: devices, seed, data, variables, and then `fit`."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import keras

from dsource import DataSource, DsourceError, MissingModeError, Mode
from dsource.inputs import Inputs, Source, open_inputs
from dsource.inputs.arrays import Arrays
from dsource.keras_compat import Config
from dsource.models import prepare
from dsource.models.backend import own_errors_unwrapped
from dsource.models.data_sample import SAMPLE_SECONDS, DataSample, read_sample
from dsource.models.networks import DEFAULT_ACTIVATION, DEFAULT_WIDTHS, REFERENCE_NETWORKS
from dsource.models.privacy.encoding import Encoding
from dsource.models.privacy.ledger import Ledger
from dsource.models.privacy.source_choices import choice_by_data
from dsource.models.training import compiling, private_run, run_data
from dsource.models.training.checkpoints import Checkpoint, Epoch, RunFolder, State
from dsource.models.training.devices import choose_devices, mirrored
from dsource.models.training.feeding import Feed, make_feed
from dsource.models.training.reporting import Progress, Result
from dsource.models.training.settings import DEFAULT_BATCH_SIZE, DEFAULT_EPOCHS, NOT_PRIVATE, RunData, Settings
from dsource.models.training.statement import privacy_of
from dsource.models.training.target import LoadObject, Say, Target
from dsource.nest import Element
from dsource.sources.encoding import LABEL_SCALE
from dsource.sources.indexed import is_ready_made


class Served(Protocol):
    dataset: Iterable[Element]


def run(
    settings: Settings,
    folder: RunFolder | None,
    *,
    named_data: RunData,
    load_target: Callable[[], Target],
    load_object: LoadObject,
    say: Say,
    serve: Callable[[Inputs], Served] | None = None,
) -> Result:
    """Train up to `settings.epochs`. `serve` has other processes make the inputs' batches."""
    devices = choose_devices(settings.devices or 1, say)
    _seed(settings)
    target = load_target()
    if target.fit_options.get("callbacks"):
        say("The script's callbacks are not run.")
    resumed = folder.last if folder else None
    earlier = folder.data if folder and resumed else None
    with devices.making_variables():
        own = _own_model(settings, target, resumed, load_object, say)
        network = None
        if own is not None:
            network, settings = compiling.unwrap(own, settings)
    if serve and settings.is_private:
        raise DsourceError(NOT_PRIVATE)

    settings, private = settings.over(_settings_of_script(target)), None
    groups = target.fit_options.get("groups")
    # A run of an earlier release goes on with the data as it read it.
    if settings.is_private and (resumed is None or (earlier and earlier.encoding is not None)):
        private = private_run.set_up(settings, target.source, network, _kept_encoding(earlier, own), groups, say)
    if private is None and settings.privacy_unit:
        raise DsourceError("--privacy-unit needs a table, and a run that had the option from its start.")
    settings = _with_defaults(private.settings if private else settings, has_model=own is not None)
    assert settings.batch_size
    encoded = private.data if private else run_data.for_network(target.source, settings.batch_size, earlier)
    with open_inputs(encoded, Mode.TRAIN, settings.batch_size) as inputs:
        record = run_data.recorded(named_data, encoded, inputs)
        run_data.refuse_if_changed(earlier, record)
        data = serve(inputs).dataset if serve else inputs.loader.original
        sample = private.sample() if private else read_sample(inputs, seconds=SAMPLE_SECONDS)
        feed = make_feed(inputs, data, settings.batch_size, settings.steps_per_epoch)
    encoding = private.data.encoding if private else Encoding()

    # Again, so that the weights do not depend on how many numbers were drawn while the data was loaded.
    _seed(settings)
    with devices.making_variables():
        if network is None:
            network = _reference_network(settings, sample, resumed, encoding, say)
        weighs_metrics = encoding.label is not None  # Examples of unknown classes weigh nothing.
        model = compiling.prepare_model(network, sample, settings, load_object, resumed, weighs_metrics=weighs_metrics)
    if private:
        private.enter(model)
    elif settings.is_private and choice_by_data(inputs.source, has_groups=False):
        Ledger(network).end_guarantee("statistics")
    say(f"Training {network.name} ({network.count_params():,} weights) with {compiling.describe(network)}.")
    _say_unit_of_label(record, encoding, say)

    class_weight = target.fit_options.get("class_weight")
    options: Config = {"steps_per_epoch": settings.steps_per_epoch, "class_weight": class_weight}
    if settings.is_private and inputs.has_random_access():
        source = inputs.source if private else _EarlierData(inputs)
        options |= {"x": source, "batch_size": settings.batch_size, "groups": private.groups if private else groups}
        expected_steps = None
    elif feed.is_endless:
        raise DsourceError("The training data is endless, so an epoch would never finish. Give --steps-per-epoch.")
    else:
        options |= feed.for_network(network).fit_arguments(class_weight)
        expected_steps = feed.expected_steps
    validation = _validation(encoded, target, settings.batch_size, say)
    if validation:
        held_out = validation.for_network(network).fit_arguments(None)["x"]
        options |= {"validation_data": held_out, "validation_steps": validation.steps}
    if folder:
        folder.begin(settings, record)
    with devices.fitting():
        return _fit(model, network, settings, folder, options, expected_steps, say)


def _kept_encoding(earlier: RunData | None, own: keras.Model | None) -> Encoding | None:
    """Return the encoding of the run that is resumed, or of the saved model that is trained further."""
    if earlier and earlier.encoding is not None:
        return Encoding.from_config(earlier.encoding)
    if own is not None and compiling.is_private(own) and own.encoding != Encoding():
        return own.encoding
    return None


def _say_unit_of_label(record: RunData, encoding: Encoding, say: Say) -> None:
    if LABEL_SCALE in record.scales:
        (mean,), (deviation,) = record.scales[LABEL_SCALE]
    elif encoding.label and encoding.label.form == "quantity":
        mean, deviation = encoding.label.scale
    else:
        return
    say(f"The network predicts (label − {mean:.6g}) / {deviation:.6g}, and its errors are in that unit.")


class _EarlierData(DataSource):
    """The data of a stored run that has no encoding, as a source that a PrivateModel samples without question."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs, self.__wrapped__ = inputs, inputs.source
        self._reads_examples_apart = isinstance(inputs.source, Arrays) or (
            is_ready_made(inputs.source) and getattr(inputs.source, "_reads_examples_apart", False)
        )

    def get_inputs(self, mode: Mode | str, batch_size: int | None = None) -> Element:
        return self._inputs.source.get_inputs(mode, batch_size)

    def get_epoch_length(self, mode: Mode | str) -> int | None:
        return self._inputs.declared_length()

    def get_examples(self, mode: Mode | str, indices: Sequence[int]) -> Element:
        return self._inputs.get_examples(indices)


def _seed(settings: Settings) -> None:
    """A resumed run keeps its seed, since the data's split into train and eval may depend on it."""
    if settings.seed is not None:
        keras.utils.set_random_seed(settings.seed)


def _settings_of_script(target: Target) -> Settings:
    epochs, steps_per_epoch = map(target.fit_options.get, ("epochs", "steps_per_epoch"))
    return Settings(epochs=epochs or None, steps_per_epoch=steps_per_epoch, batch_size=target.batch_size)


def _with_defaults(settings: Settings, *, has_model: bool) -> Settings:
    model, clip_norm = None if has_model else "mlp", 1.0 if settings.is_private else None
    settings = settings.over(
        Settings(model=model, epochs=DEFAULT_EPOCHS, batch_size=DEFAULT_BATCH_SIZE, clip_norm=clip_norm)
    )
    if settings.model == "mlp":
        return settings.over(Settings(widths=DEFAULT_WIDTHS, activation=DEFAULT_ACTIVATION))
    if settings.shapes_mlp:
        raise DsourceError("--widths and --activation apply only to --model mlp.")
    return settings


def _own_model(
    settings: Settings, target: Target, resumed: Checkpoint | None, load_object: LoadObject, say: Say
) -> keras.Model | None:
    """Return the user's model, or None if the run uses a reference network."""
    name = settings.model
    if name is None and target.model is not None:
        return mirrored(target.model)
    if name is None or name in REFERENCE_NETWORKS:
        return None
    _seed(settings)
    model = prepare.own_model(name, load_object)
    if settings.is_private and not resumed and name.endswith(".keras") and not compiling.is_private(model):
        say(
            f"The weights in {name} count as public: epsilon covers only this run. "
            "To continue a private run, use --resume or its model.keras."
        )
    return mirrored(model)


def _reference_network(
    settings: Settings, sample: DataSample, resumed: Checkpoint | None, encoding: Encoding, say: Say
) -> keras.Model:
    if resumed:  # Another sample of the data might give a network of another shape.
        return resumed.load_network(compile=False)
    assert settings.model
    network = prepare.reference_network(
        settings.model,
        sample,
        widths=settings.widths or (),
        activation=settings.activation or DEFAULT_ACTIVATION,
        has_intercept=encoding.features is not None,
    )
    task = prepare.reference_task(sample)
    if task.has_spare_outputs:
        say(
            f"The first {len(sample.labels[0]):,} labels do not show how many classes there are, so the network has "
            f"{task.outputs} outputs. Declare them with Spec(class_names=...)."
        )
    return network


def _validation(source: Source, target: Target, batch_size: int, say: Say) -> Feed | None:
    try:
        with open_inputs(source, Mode.EVAL, batch_size) as inputs:
            feed = make_feed(inputs, inputs.loader.original, batch_size, target.fit_options.get("validation_steps"))
    except MissingModeError:
        say("No validation: the data has no eval mode.")
        return None
    if feed.is_endless or feed.is_unlabelled:
        say(f"No validation: the eval data {'is endless' if feed.is_endless else 'has no labels'}.")
        return None
    return feed


def _fit(
    model: keras.Model,
    network: keras.Model,
    settings: Settings,
    folder: RunFolder | None,
    options: Config,
    expected_steps: int | None,
    say: Say,
) -> Result:
    """Fit `model`, which is `network` or wraps it, and save each epoch. `options` give `fit` its data."""
    assert settings.epochs
    history: list[Epoch] = []
    if folder and folder.last:
        history += folder.last.state.history
    first_epoch = len(history)
    private = model if settings.is_private else None

    def keep(epoch: Epoch) -> None:
        if compiling.has_diverged(network):
            raise DsourceError(
                f"The weights became NaN or infinite in epoch {epoch.epoch}, which was not saved. Lower --lr (it was "
                f"{epoch.learning_rate:.3g}), add --clip-norm, or look at the data with `dsource check`."
            )
        history.append(epoch)
        if folder:
            state = State(history=tuple(history), iterations=int(network.optimizer.iterations.numpy()))
            folder.save_epoch(network, state, private)
            if private is not None:
                folder.save_statement(privacy_of(private).text())

    progress = Progress(settings.epochs, expected_steps, keep, shows_loss=compiling.loss_has_value(network))
    with own_errors_unwrapped(), contextlib.closing(progress), warnings.catch_warnings():
        if not options["steps_per_epoch"]:  # Keras says this of any data whose length it did not know.
            warnings.filterwarnings("ignore", "Your input ran out of data")
        warnings.showwarning = lambda message, *where, **more: say(f"Warning: {message}")
        if first_epoch < settings.epochs:
            model.fit(**options, initial_epoch=first_epoch, epochs=settings.epochs, verbose=0, callbacks=[progress])
    return Result(
        settings=settings,
        resumed_after_epoch=first_epoch or None,
        history=history,
        metrics=history[-1].metrics,
        privacy=None if private is None else privacy_of(private),
        model_file=str(folder.save_model(private or network)) if folder else None,
    )
