"""`slotrec init`, `predict`, `recommend` and `report`."""

import logging
import os
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from slotrec.core import ConfigError
from slotrec.core.wording import count, printable, quote

log = logging.getLogger("slotrec")

Data = Annotated[str, typer.Argument(metavar="DATA", help="A file, a folder or a glob.")]
Header = Annotated[bool | None, typer.Option("--header/--no-header", help="Whether a CSV file names its columns.")]
Delimiter = Annotated[str | None, typer.Option(metavar="CHARACTER", help="Between a CSV file's cells.")]
Decimal = Annotated[str | None, typer.Option(metavar="MARK", help="The decimal mark: a point or a comma.")]
Encoding = Annotated[str | None, typer.Option(metavar="NAME", help="Of text that is not UTF-8, such as cp1252.")]
Quoting = Annotated[bool, typer.Option("--quoting/--no-quoting", help="Whether quotes enclose a CSV file's cells.")]
ModelFile = Annotated[Path | None, typer.Option(metavar="FILE", help="Its Python file, if the model is your own.")]


def init(
    data: Data,
    label: Annotated[list[str] | None, typer.Option(metavar="COLUMN", help="Its name, or its number from 0.")] = None,
    test: Annotated[str | None, typer.Option(metavar="DATA", help="Rows to score after training.")] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Default: deepfm, or dnn for several labels.")
    ] = None,
    out: Annotated[Path, typer.Option(metavar="CONFIG", help="Where to write it.")] = Path("job.yaml"),
    positive: Annotated[str | None, typer.Option(metavar="VALUE", help="The label's value that counts as 1.")] = None,
    threshold: Annotated[float | None, typer.Option(metavar="NUMBER", help="A label from here up counts as 1.")] = None,
    header: Header = None,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    quoting: Quoting = True,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the config if it exists.")] = False,
) -> None:
    """Write a config from a look at the data."""
    from slotrec.drafting import Wishes, draft

    if os.path.lexists(out) and not overwrite:
        raise ConfigError(f"{printable(str(out))} exists. Name another with --out, or add --overwrite.")
    _spare(out, data, test)
    dialect = _dialect(header, delimiter, decimal, encoding, quoting)
    wishes = Wishes(
        data=data, labels=label or [], test=test, model=model, positive=positive, threshold=threshold, dialect=dialect
    )
    _write(out, draft(wishes, out.parent))
    log.info("Wrote %s. Look it over, and then:", printable(str(out)))
    print(printable(f"slotrec run {_word(out)}"))


def predict(
    checkpoint: Annotated[str, typer.Argument(metavar="CHECKPOINT", help="Or a bundle, or a folder of either.")],
    data: Data,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="*.csv, *.tsv or *.parquet.")] = None,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="COLUMNS", help="To carry along, with commas between.")
    ] = None,
    model: ModelFile = None,
    header: Header = None,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    quoting: Quoting = True,
) -> None:
    """Write a prediction for each row, in order: as CSV to standard output, or to a file."""
    dialect = _dialect(header, delimiter, decimal, encoding, quoting)
    kept = list(dict.fromkeys(name.strip() for names in keep or () for name in names.split(",") if name.strip()))
    _check_out(out, data)
    from slotrec.api.predictions import write_predictions
    from slotrec.api.predictor import open_scorer
    from slotrec.data import list_files

    files, scorer = list_files([data], "predict"), open_scorer(checkpoint, model)
    if twice := [name for name in kept if name in scorer.signature.names]:
        raise ConfigError(f"--keep: {quote(twice[0])} is the name of a prediction. Rename that column.")
    rows = write_predictions(scorer.predict_files(files, dialect, kept), kept, scorer.signature.names, out)
    log.info("Predicted %s with %s.", count(rows, "row"), scorer)


def recommend(
    checkpoint: Annotated[str, typer.Argument(metavar="CHECKPOINT", help="Or a bundle, or a folder of either.")],
    data: Data,
    top: Annotated[int, typer.Option(min=1, metavar="K", help="Items for each.")] = 10,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="*.csv, *.tsv or *.parquet.")] = None,
    header: Header = None,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    quoting: Quoting = True,
) -> None:
    """Write the best items for each user of a log, or the best classes for each text."""
    dialect = _dialect(header, delimiter, decimal, encoding, quoting)
    _check_out(out, data)
    from slotrec.api.predictions import write_predictions
    from slotrec.api.predictor import open_scorer
    from slotrec.data import list_files
    from slotrec.serving import recommendation

    files, scorer = list_files([data], "recommend"), open_scorer(checkpoint, None)
    names, parts = recommendation.recommend(scorer, files, dialect, top)
    log.info("Chose %s with %s.", count(write_predictions(parts, names, ["score"], out), "item"), scorer)


def _check_out(out: Path | None, data: str) -> None:
    if out:
        _spare(out, data)
        if out.suffix.lower() not in ("", ".csv", ".tsv", ".txt", ".parquet", ".pq"):
            raise ConfigError(
                f"--out {printable(str(out))}: predictions are not written so. Name a *.csv, *.tsv or *.parquet file."
            )


def report(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A job's config, or the folder of its checkpoints.")],
    out: Annotated[Path, typer.Option(metavar="FILE")] = Path("report.html"),
    data: Annotated[
        str | None, typer.Option("--data", metavar="DATA", help="Default: the job's test or validation rows.")
    ] = None,
    rows: Annotated[int, typer.Option(min=1, metavar="N", help="Score at most so many.")] = 200_000,
    model: ModelFile = None,
) -> None:
    """Write one HTML page on a trained model: curves, calibration, segments and features."""
    if out.suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"--out {printable(str(out))}: the report is a web page. Name a *.html file.")
    from slotrec.api.reports import report_of

    _write(out, report_of(run, data, rows, model))
    print(printable(str(out)))


def _dialect(
    header: bool | None, delimiter: str | None, decimal: str | None, encoding: str | None, quoting: bool
) -> Any:
    from slotrec.config import Dataset
    from slotrec.config.document import Places
    from slotrec.config.validation import build_options
    from slotrec.data.sheet import Dialect

    given = {
        key: value
        for key, value in (("delimiter", delimiter), ("decimal", decimal), ("encoding", encoding))
        if value is not None
    }
    places = Places("", {(key,): f"--{key}" for key in given})
    checked = build_options(Dataset, {"name": "", "data_path": ".", **given}, places, ())
    return Dialect(header=header, quoting=quoting, **{key: getattr(checked, key) for key in given})


def _spare(out: Path, *inputs: str | None) -> None:
    from slotrec.data import list_files

    files = list_files([each for each in inputs if each], "DATA") if out.is_file() else []
    if any(isinstance(file.path, Path) and out.samefile(file.path) for file in files):
        raise ConfigError(f"--out {printable(str(out))} is one of the data files. Write elsewhere.")


def _write(path: Path, text: str) -> None:
    from slotrec.recordio.files import Output

    with suppress(OSError):  # writing will tell
        path.parent.mkdir(parents=True, exist_ok=True)
    (file := Output(path)).write(text.encode(errors="backslashreplace"))
    file.commit()


def _word(path: object) -> str:
    return shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))


def tell_next(job: Any) -> None:
    """After a run that saved a model which can predict by itself."""
    for runner in reversed(job.runners):
        phases = job.phases_of(runner)
        own = [job.config.dataset[phase.dataset_name] for phase in phases]
        if (
            runner.trains
            and runner.save_checkpoint_path
            and not (phases[1:] or own[0].data_converter or own[0].pipe_command)
        ):
            model = f" --model {_word(phases[0].model)}" * phases[0].model.endswith(".py")
            folder = _word(runner.save_checkpoint_path.removeprefix("./"))
            keys = own[0].interactions or own[0].sessions
            labelled = keys and (keys.negatives or getattr(keys, "threshold", None) is not None)
            verb = "recommend" if own[0].log and not (labelled or model) else "predict"
            log.info(
                "%s", printable(f"Next: slotrec {verb} {folder} NEW_DATA{model}, or slotrec report {_word(job.file)}")
            )
            return
