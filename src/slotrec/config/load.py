"""From a file and overrides to a `Job`: defaults that depend on other keys, paths, and references."""

import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from slotrec.config.document import Key, Places, dotted, parse, read_text
from slotrec.config.inactive import inactive_notices
from slotrec.config.job import Config, Job
from slotrec.config.keys import name_entries, tidy_keys
from slotrec.config.overrides import Overrides, apply_overrides, plain
from slotrec.config.validation import build_options
from slotrec.core.wording import printable, quote, suggest

log = logging.getLogger("slotrec")

_PATH_KEYS = {"data_path", "model", "init_model_path", "save_checkpoint_path", "save_step_path"}


def load_job(config: str | os.PathLike[str] | Mapping[str, Any], overrides: Overrides = ()) -> Job:
    """Check all that can be checked without the model and the data."""
    if isinstance(config, Mapping):
        tree, places, folder = plain(config), Places("config"), Path()
    else:
        path = Path(config)
        tree, places = parse(read_text(path), printable(str(path)))
        folder = path.parent
    if not isinstance(tree, dict):
        raise places.error((), 'a config is a map with the keys "dataset", "phase" and "runner", and this is not.')
    name_entries(tree, places)
    apply_overrides(tree, places, overrides)
    tidy_keys(tree, places)
    tree["workspace"] = _find_workspace(tree.get("workspace"), folder, places)
    tree = _substitute(tree, tree["workspace"])
    _fill_defaults(tree, places)
    job = Job(build_options(Config, tree, places, ()), places, folder, json.loads(json.dumps(tree, default=str)))
    _check_references(job)
    for notice in dict.fromkeys(inactive_notices(job)):
        log.warning("%s", notice)
    return job


def _find_workspace(written: Any, folder: Path, places: Places) -> str:
    if written is None:
        return str(folder)
    if not isinstance(written, str):
        raise places.error(("workspace",), '"workspace" must be the path of a folder.')
    path = Path(_native(written))
    tried = list(dict.fromkeys(os.path.abspath(option) for option in (path, folder / path)))  # noqa: PTH100
    for option in (path, folder / path):
        if os.path.isdir(option):  # noqa: PTH112 (Path.is_dir raises for a name that is too long)
            return str(option)
    raise places.error(
        ("workspace",),
        f"the workspace {quote(written)} does not exist: tried {printable(' and '.join(tried))}\n"
        "Run from the folder that it is relative to, or add -o workspace=DIR.",
    )


def _native(path: str) -> str:
    return os.path.expanduser(path.replace("\\", "/").replace("\0", "\\0"))  # noqa: PTH111 (keeps globs as typed)


def _substitute(value: Any, workspace: str, name: str = "") -> Any:
    if isinstance(value, dict):
        return {key: _substitute(item, workspace, key) for key, item in value.items()}
    if isinstance(value, list):
        return [_substitute(item, workspace, name) for item in value]
    if isinstance(value, str):
        return (_native(value) if name in _PATH_KEYS else value).replace("{workspace}", workspace)
    return value


def _fill_defaults(tree: dict[str, Any], places: Places) -> None:
    datasets, phases, runners = tree["dataset"], tree["phase"], tree["runner"]
    tree.setdefault("mode", list(runners))
    first = next(iter(datasets.values()))
    for dataset in datasets.values():
        if not any(dataset.get(key) for key in ("sparse_slots", "dense_slots", "format", "data_converter")):
            inherited = ("sparse_slots", "dense_slots", "format", "label", "padding", "hash_ids")
            dataset.update({key: first[key] for key in inherited if key in first and key not in dataset})
    model = next((phase["model"] for phase in phases.values() if "model" in phase), None)
    for name, phase in phases.items():
        if model is not None:
            phase.setdefault("model", model)
        if name in datasets or len(datasets) == 1:
            phase.setdefault("dataset_name", name if name in datasets else first["name"])
        elif "dataset_name" not in phase:
            problem = f"phase {quote(name)} has no dataset_name, and no dataset has its name. Add one."
            raise places.error(("phase", name), f"{problem}\n{suggest(name, datasets)}")
    for runner in runners.values():
        runner.setdefault("phases", list(phases))
        if len(runners) == 1 and "trainer_class" not in runner:
            runner.setdefault("class", "train")
        if isinstance(runner.get("validation"), str):
            runner["validation"] = {"dataset_name": runner["validation"]}
        if isinstance(gpus := runner.get("selected_gpus"), list | int):
            runner["selected_gpus"] = ",".join(map(str, gpus)) if isinstance(gpus, list) else str(gpus)


def _check_references(job: Job) -> None:
    config = job.config

    def expect(key: Key, name: str, kind: str, choices: Mapping[str, Any]) -> None:
        if name not in choices:
            problem = f"{dotted(key)} names {quote(name)}, but there is no such {kind}."
            raise job.places.error(key, f"{problem}\n{suggest(name, choices)}")

    for name in config.mode:
        expect(("mode",), name, "runner", config.runner)
    for runner in job.runners:
        key = ("runner", runner.name)
        if runner.kind is None:
            raise job.places.error(
                key, f'runner {quote(runner.name)} has no class. Add "class: train" or "class: infer".'
            )
        for name in runner.phases:
            expect((*key, "phases"), name, "phase", config.phase)
            expect(("phase", name, "dataset_name"), config.phase[name].dataset_name, "dataset", config.dataset)
        if runner.validation:
            expect((*key, "validation", "dataset_name"), runner.validation.dataset_name, "dataset", config.dataset)
