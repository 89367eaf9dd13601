"""The command line. Results go to standard output; progress and logs to standard error."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from slotrec.cli.output import Summary, start_logging
from slotrec.core import SlotrecError
from slotrec.core.version import __version__

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

Config = Annotated[Path, typer.Argument(metavar="CONFIG", help="The job's YAML file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("-o", "--override", metavar="KEY=VALUE", help="Set a dotted key, as in runner.train.epochs=3."),
]
SummaryFile = Annotated[Path | None, typer.Option(metavar="FILE", help="Write each pass's figures as JSON.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"slotrec {__version__}")
        raise typer.Exit


@app.callback()
def slotrec(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Train and evaluate recommendation and click-through models from one YAML file."""


@app.command()
def demo(folder: Annotated[Path, typer.Argument(help="Where to put it.")] = Path("slotrec-demo")) -> None:
    """Make a small click log, train DeepFM on it, and leave the config to edit."""
    from slotrec.cli.demo import run_demo

    run_demo(folder)


@app.command()
def run(
    config: Config,
    overrides: Overrides = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the last complete checkpoint.")] = False,
    summary: SummaryFile = None,
) -> None:
    """Run the runners that the config's mode names."""
    from slotrec import api

    with Summary(summary) as record:
        api.run(config, overrides, resume=resume, on_pass=record)


@app.command()
def check(config: Config, overrides: Overrides = None) -> None:
    """Check the config and read all its data; show the first rows and each slot's coverage."""
    from slotrec.config import load_job

    job = load_job(config, overrides or ())

    from slotrec.cli.check import check_job

    check_job(job)


@app.command()
def models() -> None:
    """List the built-in models and their hyper_parameters."""
    from slotrec.cli.models import print_models

    print_models()


def main() -> None:
    start_logging()
    try:
        app()
    except SlotrecError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except MemoryError:
        print(
            "Out of memory. Lower batch_size or shuffle_buffer, turn cache off, or narrow the tables.", file=sys.stderr
        )
        sys.exit(1)
