"""The command line. Results go to standard output; progress and logs to standard error."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from slotrec.cli import bundles, records, tables
from slotrec.cli.master import master
from slotrec.cli.options import Config, Overrides
from slotrec.cli.output import Summary, start_logging
from slotrec.core import SlotrecError
from slotrec.core.version import __version__
from slotrec.core.wording import printable

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.add_typer(records.app, name="records")
for command in (tables.init, tables.predict, tables.recommend, tables.report, bundles.export, bundles.serve, master):
    app.command()(command)

Backend = Annotated[Path | None, typer.Option("-b", "--backend", metavar="FILE", help="Submit it to Kubernetes.")]
SummaryFile = Annotated[Path | None, typer.Option(metavar="FILE", help="Write each pass's figures as JSON.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"slotrec {__version__}")
        raise typer.Exit


@app.callback(invoke_without_command=True)
def slotrec(
    context: typer.Context,
    model: Annotated[
        Path | None, typer.Option("-m", "--model", metavar="CONFIG", help="Run it, as PaddleRec's -m.")
    ] = None,
    backend: Backend = None,
    overrides: Overrides = None,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Train and evaluate recommendation and click-through models from one YAML file."""
    if context.invoked_subcommand and (model or backend or overrides):
        raise typer.BadParameter("-m takes the place of a command, and a command's options follow it.")
    if not context.invoked_subcommand:
        if model is None:
            raise typer.BadParameter("give a command, or -m CONFIG.")
        _submit(model, overrides, backend, False) if backend else _run(model, overrides, False, None, as_paddlerec=True)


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
    backend: Backend = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="With -b, only print the manifest.")] = False,
) -> None:
    """Run the runners that the config's mode names."""
    if dry_run and not backend:
        raise typer.BadParameter("--dry-run goes with -b. To check a job without running it, use slotrec check.")
    if backend and summary:
        raise typer.BadParameter("--summary cannot go with -b: the job runs elsewhere, and prints its passes there.")
    _submit(config, overrides, backend, dry_run) if backend else _run(config, overrides, resume, summary, False)


def _submit(config: Path, overrides: list[str] | None, backend_file: Path, dry_run: bool) -> None:
    from slotrec import api
    from slotrec.cluster import kubernetes
    from slotrec.cluster.backend import load_backend

    backend = load_backend(backend_file)
    text = kubernetes.as_yaml(kubernetes.manifests(api.load(config, overrides), overrides or [], backend))
    print(text if dry_run else kubernetes.submit(text, backend), end="")


def _run(config: Path, overrides: list[str] | None, resume: bool, summary: Path | None, as_paddlerec: bool) -> None:
    from slotrec import api
    from slotrec.paddlerec.lines import is_paddlerec_job

    with Summary(summary) as record:
        job = api.load(config, overrides)
        record.as_paddlerec = as_paddlerec or is_paddlerec_job(job)
        start_logging(record.as_paddlerec)

        from slotrec.api.jobs import run_job

        run_job(job, resume, record)
    if not record.as_paddlerec:
        tables.tell_next(job)


@app.command()
def check(
    config: Config,
    overrides: Overrides = None,
    resolved: Annotated[bool, typer.Option("--resolved", help="Print it as a native config instead.")] = False,
) -> None:
    """Check the config and read all its data; show the first rows and each slot's coverage."""
    from slotrec import api

    job = api.load(config, overrides)
    if resolved:
        import yaml

        from slotrec.config import native_tree

        print(yaml.safe_dump(native_tree(job.tree), sort_keys=False, width=120), end="")
        return

    from slotrec.api.jobs import check_job

    for line in check_job(job):
        print(printable(line), flush=True)


@app.command()
def models(name: Annotated[str | None, typer.Argument(help="One model, or a family.")] = None) -> None:
    """List the built-in models. With a name, show its hyper_parameters too."""
    from slotrec.cli.models import print_models

    print_models(name)


def main() -> None:
    start_logging()
    try:
        app()
    except SlotrecError as error:
        kind = next(kind for kind in type(error).__mro__ if kind.__module__ == SlotrecError.__module__)
        print(f"{kind.__name__}: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except MemoryError:
        print(
            "Out of memory. Lower batch_size or shuffle_buffer, turn cache off, or narrow the tables.", file=sys.stderr
        )
        sys.exit(1)
