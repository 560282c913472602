"""dsource prepare"""

import inspect
import sys
import time
from pathlib import Path

import click

from dsource.cli import options
from dsource.cli.guard.protection import current_guard
from dsource.cli.output import claim_outputs, print_result, say
from dsource.cli.running import guarded
from dsource.cli.target import load_target, say_if_stretched


@click.command(epilog=options.TARGET_HELP)
@options.target_arguments
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(file_okay=False),
    help="The folder of the store. It must be new, empty or an earlier store, which is replaced.",
)
@options.timeout_option
@guarded
def command(
    target: str, script_args: tuple[str, ...], settings: dict[str, object], output: str, timeout: float
) -> None:
    """Decode the data once, into a store that is many times faster to read."""
    from dsource.explain import printable
    from dsource.files import for_real
    from dsource.store.draft import check_output, draft_folder
    from dsource.store.format import read_manifest
    from dsource.store.origin import watching_files
    from dsource.store.preparing import prepare
    from dsource.units import format_bytes

    folder = Path(output).expanduser().resolve()  # now, because a user's script may change the working directory
    check_output(folder)
    claim_outputs([folder], inputs=[target])
    current_guard().allow_folder(draft_folder(folder))
    may_run_code = Path(target).suffix in (".py", ".ipynb") or not Path(target).exists()
    started = time.time()
    with watching_files() as opened:
        source = load_target(target, settings, script_args, loop_timeout=timeout).source
    say_if_stretched(source)
    described = " ".join([target, *script_args]), {key: repr(value) for key, value in settings.items()}
    files = opened | _imported_files() if may_run_code else ()
    prepare(source, folder, described=described, files=files, started=started, timeout=timeout)
    size = for_real(lambda: sum(file.stat().st_size for file in folder.rglob("*.npy")))
    manifest = for_real(lambda: read_manifest(folder))
    splits = ", ".join(f"{split.length:,} {name}" for name, split in manifest.splits.items())
    print_result(printable(f"Wrote {splits} to {folder} ({format_bytes(size)})."))
    say("Give that folder to any command as its target, or to dsource.sources.from_path.")


def _imported_files() -> set[str]:
    """Python opens only the compiled form of a module that it has imported before."""
    files = (vars(module).get("__file__") for module in list(sys.modules.values()) if inspect.ismodule(module))
    return {file for file in files if isinstance(file, str)}
