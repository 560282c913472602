"""dsource check"""

import click

from dsource.cli.options import TARGET_HELP, Duration, batch_size_option, html_option, json_option, target_arguments
from dsource.cli.output import claim_outputs, deliver
from dsource.cli.running import guarded
from dsource.cli.target import NoLoaderError, Target, load_target


@click.command(epilog=TARGET_HELP)
@target_arguments
@batch_size_option
@click.option("--ignore", multiple=True, metavar="CODE", help="A check to leave out, such as frozen-order. Repeatable.")
@click.option("--strict", is_flag=True, help="Exit with 1 for a suspicion too.")
@click.option(
    "--max-examples",
    type=click.IntRange(min=1),
    default=200_000,
    show_default=True,
    help="The most examples to read in one epoch.",
)
@click.option("--duration", type=Duration(), default="10s", show_default=True, help="The longest to read one epoch.")
@click.option("--timeout", type=Duration(), default="60s", show_default=True, help="The longest to wait for one batch.")
@json_option
@html_option
@guarded
def command(
    target: str,
    script_args: tuple[str, ...],
    settings: dict[str, object],
    batch_size: int | None,
    ignore: tuple[str, ...],
    strict: bool,
    max_examples: int,
    duration: float,
    timeout: float,
    json_path: str | None,
    html_path: str | None,
) -> None:
    """Find data that is silently wrong. Exits with 1 if there are findings."""
    from dsource.profiling.audit.checker import Loop, Options, audit, audit_losses, known_codes
    from dsource.profiling.audit.evidence import Training
    from dsource.profiling.audit.watch import Watched
    from dsource.sources import for_inspection
    from dsource.usercode import Line

    codes = known_codes(code for given in ignore for code in given.split(","))
    claim_outputs([json_path, html_path], inputs=[target])
    options = Options(codes, max_examples, duration, timeout, progress=True, strict=strict)
    watched = Watched()

    def loop_of(loaded: Target) -> Loop:
        training = Training(loaded.model, loaded.fit_options, loaded.fit_call and Line(*loaded.fit_call), watched)
        source = for_inspection(loaded.source, at_own_size=loaded.model is None)
        return Loop(source, training, batch_size or loaded.batch_size)

    with watched.listening():
        try:
            with watched.training():
                on_loader = watched.before_first_read
                loaded = load_target(target, settings, script_args, loop_timeout=timeout, on_loader=on_loader)
        except NoLoaderError:
            if not watched.losses.calls:
                raise
            result = audit_losses(watched, target, options)
        else:
            loops = [loop_of(each) for each in (loaded, *loaded.others)]
            result = audit(loops, loaded.name, options)
            if html_path:
                result = result.with_pictures(loops[0].source, batch_size=loops[0].batch_size)
    deliver(result, json_path, html_path)
    if result.failed:
        raise click.exceptions.Exit(1)
