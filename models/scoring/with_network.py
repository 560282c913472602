"""Scoring with a network: which one, and at which of its weights."""

import keras

from dsource import DsourceError
from dsource.inputs import Inputs
from dsource.models import prepare
from dsource.models.data_sample import DataSample
from dsource.models.methods import require_backend
from dsource.models.networks import REFERENCE_NETWORKS
from dsource.models.scoring import checkpoints, scorer
from dsource.models.scoring.options import Options
from dsource.models.scoring.reading import Measured, feed_of, read_once
from dsource.models.training.checkpoints import list_checkpoints
from dsource.models.training.compiling import bare_network
from dsource.models.training.settings import DEFAULT_EPOCHS
from dsource.models.training.target import LoadObject, Say, Target


def network_scores(
    options: Options,
    target: Target,
    inputs: Inputs,
    training: Inputs,
    network: keras.Model,
    length: int | None,
    say: Say,
) -> Measured:
    if not length:
        feed_of(options, target, inputs)  # Endless data is refused before any training.
    epochs = options.epochs or 0
    if options.epochs is None and not options.saved and int(network.optimizer.iterations) == 0:
        epochs = DEFAULT_EPOCHS

    with checkpoints.restored_afterwards(network):
        if options.saved:
            weights = checkpoints.saved_weights(network, options.saved)
        elif epochs:
            say(f"Training {network.name} for {epochs} epoch{'s' * (epochs > 1)}. The result is not saved.")
            feed, class_weight = feed_of(options, target, training, network), target.fit_options.get("class_weight")
            weights = training.run(lambda: checkpoints.trained_weights(network, training, feed, epochs, class_weight))
        else:
            say("Scoring at the model's own weights. Several checkpoints rank better: see --checkpoints and --epochs.")
            weights = [network.get_weights()]
        measure = scorer.Scorer(network, weights, by=options.by, keep=options.count, total=length)
        scores, top = read_once(options, target, inputs, length, measure, network)
    return Measured(scores, top.__getitem__, len(weights), epochs)


def network_for(options: Options, target: Target, sample: DataSample, load_object: LoadObject) -> keras.Model:
    """Return the network, built and compiled. A model that clips or adds noise is scored, and trained, without."""
    require_backend("dsource score with a network")
    if options.seed is not None:
        keras.utils.set_random_seed(options.seed)
    name, run = options.model, options.run_folder
    if name is None and target.model is None:
        name, run = "mlp", options.checkpoints
    if run:
        if not (run / "run.json").exists() and checkpoints.loose_files(run):
            raise DsourceError(
                f"{run} is no run of `dsource train`, so name the model too: "
                f"--model FILE.keras (or file.py:name) --checkpoints {run}"
            )
        model = list_checkpoints(run)[-1].load_network()
    elif name is None:
        model = target.model
    elif name in REFERENCE_NETWORKS:
        model = prepare.reference_network(name, sample)
    else:
        model = prepare.own_model(name, load_object)
    network = bare_network(model)
    prepare.make_ready(network, sample)
    scorer.check_has_example_losses(network)
    return network
