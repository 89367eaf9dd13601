"""The text of a first config."""

import logging
import math
import os
from pathlib import Path

from slotrec.core import ConfigError, DataError
from slotrec.core.remote import is_url
from slotrec.core.wording import listing, suggest
from slotrec.core.zoo import FAMILIES, MANY_LABELS, built_in_name
from slotrec.data import list_files
from slotrec.drafting.settings import settings_for
from slotrec.drafting.slots import first_lines, format_of, survey_libfm, survey_slots
from slotrec.drafting.table import survey_table
from slotrec.drafting.wishes import Findings, Wishes, entry, flow

log = logging.getLogger("slotrec")

MODELS = (*FAMILIES["rank"], *FAMILIES["multitask"])  # those that take any columns
_COMMENTS = {
    "cache": "keeps the rows in memory after the first epoch",
    "sparse_optimizer": "for the ids' rows; it moves rare ones little",
    "sparse_feature_dim": "the width of an embedding",
}


def draft(wishes: Wishes, folder: Path) -> str:
    """For a config that will lie in `folder`."""
    _check(wishes)
    found = _survey(wishes)
    model = (wishes.model or ("dnn" if found.tasks[1:] else "deepfm")).strip()
    model = _path(model, folder) if model.endswith(".py") else str(built_in_name(model))
    if found.tasks[1:] and model in MODELS and model not in MANY_LABELS:
        problem = f"--model {model} has one output, and there are {len(found.tasks)} labels."
        raise ConfigError(f"{problem} Use one of {listing(MANY_LABELS)}.")
    if model == "esmm" and len(found.tasks) != 2:
        raise ConfigError("--model esmm takes two labels. Give --label for the click, and then for the conversion.")
    settings = settings_for(found, model)
    if not settings.mixed:
        log.warning("the rows seem to be sorted by their label, and are too many to shuffle at once. Shuffle the file.")
    train = [
        entry("data_path", _path(wishes.data, folder)),
        *(entry(k, v, _COMMENTS.get(k, "")) for k, v in settings.dataset.items()),
    ]
    lines = [
        f"# Written by `slotrec init` for about {found.rows:,} rows. `slotrec check` shows how they are read.",
        "dataset:", "  - name: train", *(f"    {line}" for line in (*train, *found.lines)),
    ]  # fmt: skip
    if wishes.test:
        test = {"name": "test", "data_path": _path(wishes.test, folder), **found.test_keys}
        lines.append(f"  - {flow(test)}  # read as the first is")
    lines += [
        "",
        "hyper_parameters:",
        *(f"  {entry(k, v, _COMMENTS.get(k, ''))}" for k, v in settings.hyper_parameters.items()),
    ]
    lines += ["", "phase:", f"  - {flow({'name': 'train', 'model': model})}  # `slotrec models` lists the others"]
    lines += ["  - {name: test}"] * bool(wishes.test)
    runner = ["class: train", "phases: train", entry("epochs", settings.epochs, "at most" * bool(settings.validation))]
    if settings.validation:
        runner.append(entry("validation", settings.validation, "stops when the held-out rows no longer gain"))
    runner += [
        entry("save_checkpoint_path", "{workspace}/model"),
        entry("keep_checkpoints", 1, "beside the best" * bool(settings.validation)),
    ]
    lines += ["", "runner:", "  - name: train", *(f"    {line}" for line in runner)]
    lines += ["  - {name: test, class: infer, phases: test}  # scores the best epoch"] * bool(wishes.test)
    return "\n".join(lines) + "\n"


def _check(wishes: Wishes) -> None:
    name = (wishes.model or MODELS[0]).strip()
    if built_in_name(name) not in (None, *MODELS):
        problem = f"--model {name} gives its slots roles, which init cannot tell."
        raise ConfigError(f"{problem}\nStart from its recipe in examples/zoo, or name one of {listing(MODELS)}.")
    if not built_in_name(name) and not (name.endswith(".py") and Path(name).is_file()):
        raise ConfigError(f"--model is neither a built-in model nor a .py file that exists.\n{suggest(name, MODELS)}")
    if wishes.threshold is not None and (wishes.positive is not None or not math.isfinite(wishes.threshold)):
        raise ConfigError("--threshold is a finite number, and does not go with --positive. Give one of them.")


def _survey(wishes: Wishes) -> Findings:
    files, tests = list_files([wishes.data], "DATA"), list_files([wishes.test], "--test") if wishes.test else []
    if records := next((file for file in files if file.holds_records), None):
        raise DataError(f"{records}: a RecordIO file needs no features. Name it as a dataset's data_path.")
    lines = first_lines(files)
    if wishes.dialect.delimiter or not (kind := format_of(lines)):
        return survey_table(files, tests, wishes)
    if wishes.positive is not None or wishes.threshold is not None:
        raise ConfigError(f"--positive and --threshold are for tables, and these are {kind} lines.")
    return survey_libfm(files, lines) if kind == "libfm" else survey_slots(files, lines, wishes)


def _path(written: str, folder: Path) -> str:
    """From the config's folder if it lies below that, so that the two can move together."""
    if is_url(written):
        return written
    full, base = (Path(os.path.abspath(path)) for path in (written, folder))  # noqa: PTH100 (links stay as they are)
    return f"{{workspace}}/{full.relative_to(base).as_posix()}" if full.is_relative_to(base) else full.as_posix()
