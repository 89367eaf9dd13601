"""`slotrec export`."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import cast, get_args

from slotrec.api.judging import is_config, job_and_scorer, judged_rows
from slotrec.api.opening import newest_bundle
from slotrec.api.writing import write_whole
from slotrec.core import ConfigError, SlotrecError
from slotrec.core.remote import is_url
from slotrec.core.wording import count, listing, printable, quote
from slotrec.data import Scoring, Source
from slotrec.export.bundles import export_bundle
from slotrec.export.examples import Examples
from slotrec.export.folder import check_folder, check_no_base
from slotrec.export.series import source_of
from slotrec.export.single_file import single_file
from slotrec.serving.bundle import Bundle
from slotrec.serving.extras import need
from slotrec.tables.frozen import Precision
from slotrec.training.prediction import NetworkScorer, judge
from slotrec.training.scores import metrics_of

log = logging.getLogger("slotrec")

_JUDGED_ROWS, _MADE_UP_ROWS = 1_000_000, 500


def export(
    path: str, out: str, precision: str | None, base: str | None, single: bool, data: str | None, model: Path | None
) -> list[str]:
    """Returns lines on what rounding the tables has changed."""
    if precision is not None and (precision := precision.lower()) not in get_args(Precision):
        raise ConfigError(f"--precision is one of {listing(get_args(Precision))}, and not {quote(precision)}.")
    if is_url(out):
        raise ConfigError(f"--out {printable(out)}: export to a folder of this machine, and copy that.")
    if single and base:
        raise ConfigError("--single-file holds all rows, and so takes no --base.")
    for package in ("onnx", "onnxruntime"):
        need(package)
    target = _single_target(Path(out)) if single else _bundle_target(Path(out))
    under = Bundle.open(newest_bundle(base)) if base else None
    chosen = cast(Precision, precision or (under.manifest["precision"] if under else "fp32"))
    job, scorer = job_and_scorer(path, model)
    with ExitStack() as stack:

        def rows() -> Source:
            return stack.enter_context(judged_rows(job(), scorer, data, is_config(path)))

        changes = _changes(scorer, rows, bool(data)) if chosen != "fp32" or data else None
        if single:
            write_whole(target, graph := single_file(scorer, chosen))
            log.info("Exported %s: %.1f MB.", printable(str(target)), len(graph) / 1e6)
        else:
            export_bundle(scorer, target, chosen, source_of(scorer.checkpoint), under)
        return [f"{chosen}: {line}" for line in changes()] if changes else []


def _bundle_target(out: Path) -> Path:
    if out.suffix.lower() == ".onnx" and not out.is_dir():
        raise ConfigError(f"--out {printable(str(out))}: a bundle is a folder. Name one, or add --single-file.")
    with suppress(OSError):  # writing will tell
        check_folder(out)
    check_no_base(out)
    return out


def _single_target(out: Path) -> Path:
    return out if out.suffix.lower() == ".onnx" and not out.is_dir() else out / "model.onnx"


def _changes(scorer: NetworkScorer, rows: Callable[[], Source], asked: bool) -> Callable[[], list[str]]:
    """Measures the scorer now, and gives the function that tells how it has changed since."""
    try:
        source = rows()
        where, old = _metrics(scorer, source)
    except SlotrecError as error:
        if asked:
            raise
        log.warning(
            "%s\nSo no metric is compared. For that, name labelled rows with --data.", str(error).splitlines()[0]
        )
        with scorer.scoring() as score:
            scores = score(batch := Examples(scorer).batch(_MADE_UP_ROWS, 1, 1))

        def moved() -> list[str]:
            with scorer.scoring() as score:
                return [f"scores of {len(batch)} made-up rows move by up to {abs(score(batch) - scores).max():.2g}"]

        return moved

    def changed() -> list[str]:
        _, new = _metrics(scorer, source)
        names = [name for name in old if name.endswith(("auc", "logloss"))] or list(old)
        return [
            f"{name} {old[name]:.6f} -> {new[name]:.6f} ({new[name] - old[name]:+.6f}) on {where}" for name in names
        ]

    return changed


def _metrics(scorer: NetworkScorer, source: Source) -> tuple[str, dict[str, float]]:
    metrics, rows = metrics_of(scorer.network.model, Scoring(judged=source.layout.scoring.judged), False), 0
    with scorer.stepping() as step, closing(iter(source.quietly().read(threads=scorer.threads))) as batches:
        for batch, _ in batches:
            judge(step, batch, metrics)
            if (rows := rows + len(batch)) >= _JUDGED_ROWS:
                break
    found = {name: value for metric in metrics for name, value in metric.result().items() if value is not None}
    if not found:
        raise ConfigError(f"dataset {quote(source.name)} gives no metric.")
    return f"{count(rows, 'row')} of {quote(source.name)}", found
