"""`--service` and `--workers`: reading a command's data through the tf.data service."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import click

from dsource.cli.guard.exits import COULD_NOT_RUN, end_process
from dsource.cli.guard.protection import current_guard, is_guarding
from dsource.errors import DsourceError

if TYPE_CHECKING:
    from dsource.inputs import Inputs
    from dsource.profiling.service.served import ServedData

Serve = Callable[..., "ServedData"]


def service_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the parameters `service` and `workers`, which `serving` takes."""
    command = click.option(
        "--workers",
        type=click.IntRange(min=1),
        metavar="N",
        help="Run the pipeline in N local processes of the tf.data service.",
    )(command)
    return click.option(
        "--service", metavar="ADDRESS", help="Run the pipeline on the tf.data service with this dispatcher, HOST:PORT."
    )(command)


@contextlib.contextmanager
def serving(address: str | None, workers: int | None) -> Iterator[Serve | None]:
    """Give `serve(inputs)`, which has workers make that data inside the block, or None if neither is set."""
    if address is None and workers is None:
        yield None
        return
    if address is not None and workers is not None:
        raise DsourceError("--workers starts its own service, and --service names one that runs. Give one of them.")
    from dsource.profiling.service.cluster import local_cluster
    from dsource.profiling.service.health import Service

    with contextlib.ExitStack() as stack:
        service: Service | None = None
        if address is not None:
            service = stack.enter_context(contextlib.closing(Service(address, _give_up)))

        def serve(inputs: "Inputs", *, only_looks: bool = False) -> "ServedData":
            nonlocal service
            from dsource.profiling.service.served import ServedData

            if service is None:
                # Only now, so that the workers start in the folder that a script has changed to.
                cluster = stack.enter_context(local_cluster(workers or 1))
                service = stack.enter_context(contextlib.closing(Service(cluster.address, _give_up)))
            return ServedData(inputs, service, only_looks=only_looks)

        try:
            yield serve
        except Exception as error:
            cause = service and service.cause_of(error)
            if cause:
                raise DsourceError(cause) from error
            raise


def _give_up(trouble: str) -> None:
    """End the process, since the main thread is stuck inside TensorFlow, where no exception reaches it."""
    # A kernel must live on. It only profiles, and so reads under a timeout.
    if not (is_guarding() and current_guard().cell):
        end_process(COULD_NOT_RUN, f"Error: {trouble}")
