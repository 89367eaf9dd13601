"""What a phase's `model` means: a built-in name, a Python file, or the path of a PaddleRec model."""

import hashlib
import json
import logging
import os
import shlex
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path

from slotrec.checkpoint import Checkpoint
from slotrec.config import Job, Phase
from slotrec.core import ConfigError
from slotrec.core.wording import printable, quote, suggest
from slotrec.core.zoo import built_in_name
from slotrec.models.catalog import BUILT_IN, load_model_file
from slotrec.paddlerec.fingerprints import is_paddle_code
from slotrec.paddlerec.models import changed_file, stock_model
from slotrec.paddlerec.zoo import SIZE_KEYS, namesake
from slotrec.training import ModelChoice
from slotrec.training.feeds import files_of

log = logging.getLogger("slotrec")


class NotBuiltInError(ConfigError):
    """The job is a sound one of PaddleRec's, so its data can still be checked."""


def model_chooser(job: Job) -> Callable[[Phase], ModelChoice]:
    """Each model is found once, however many phases name it."""
    chosen: dict[str, ModelChoice] = {}

    def choose(phase: Phase) -> ModelChoice:
        if phase.model not in chosen:
            chosen[phase.model] = _choose(job, phase)
        return chosen[phase.model]

    return choose


def _choose(job: Job, phase: Phase) -> ModelChoice:
    key, name = ("phase", phase.name, "model"), phase.model.strip().lower()
    if built_in := built_in_name(name):
        # With a width that it does not read, logistic_regression can stand in for any other.
        idle = ("sparse_feature_dim",) if built_in == "logistic_regression" else ()
        return ModelChoice(built_in, BUILT_IN[built_in], idle=idle)
    if not name.endswith(".py"):
        problem = f"{quote(phase.model)} is neither a built-in model nor a .py file."
        raise job.places.error(key, f"{problem}\n{suggest(Path(name).name, BUILT_IN)}")
    written = Path(phase.model)
    path = next(filter(os.path.isfile, (written, job.folder / written)), None)
    if path and not is_paddle_code(path):
        return _own(path)
    place = job.places.of(*key)
    if choice := stock_model(path or written, job.config.hyper_parameters.model_extra or {}):
        if changed := changed_file(path or written, choice.name):
            raise job.places.error(
                key,
                f"{printable(str(changed))} differs from PaddleRec's own {choice.name}, and slotrec cannot run Paddle "
                f"code.\nTo use the built-in model without your changes, add: {_options_for(job, choice)}\n"
                "To keep your changes, port the file as docs/migrating.md shows.",
            )
        notice = "%s: %s is PaddleRec's %s: using the built-in model of that name."
        log.warning(notice, place, printable(str(written)), choice.name)
        return choice
    advice = "Name a file with a slotrec Model (docs/migrating.md ports one), or one that `slotrec models` lists."
    if namesake(path or written):
        dataset = job.config.dataset[phase.dataset_name]
        empty = (
            "" if any(file.size for file in files_of(job, dataset)) else f" Dataset {quote(dataset.name)} has no rows."
        )
        raise NotBuiltInError(
            f"{place}: the two models of PaddleRec's movie demo are not built in.{empty}\n"
            f"examples/movies does the same with two_tower and deepfm. {advice}"
        )
    problem = "is Paddle code, which slotrec cannot run" if path else "does not exist"
    raise job.places.error(key, f"the model file {printable(str((path or written).absolute()))} {problem}.\n{advice}")


def _options_for(job: Job, choice: ModelChoice) -> str:
    """The overrides with which the built-in name means what the path of PaddleRec's model does."""
    keys = [f"phase.{name}.model={choice.name}" for name in job.config.phase]
    unset = {field.name for field in fields(choice.model.Config)} - set(job.config.hyper_parameters.model_extra or {})
    keys += [f"hyper_parameters.{key}={json.dumps(value)}" for key, value in choice.defaults.items() if key in unset]
    keys += [f"hyper_parameters.loss_reduction={choice.loss_reduction}"]
    return printable(shlex.join(part for key in keys for part in ("-o", key)))


def stored_model(checkpoint: Checkpoint, file: str | os.PathLike[str] | None) -> ModelChoice:
    """A checkpoint runs no code that it names, so a model of one's own has to be given."""
    name = checkpoint.manifest["network"]["model"]
    if file is not None:
        if not Path(file).is_file():
            raise ConfigError(f"the model file {printable(str(Path(file).absolute()))} does not exist. Correct it.")
        return _own(Path(file))
    if name not in BUILT_IN or checkpoint.manifest.get("model_code"):
        raise ConfigError(f"{checkpoint} is of your own model {quote(name)}. Name its Python file with --model.")
    return ModelChoice(name, BUILT_IN[name])


def _own(path: Path) -> ModelChoice:
    model = load_model_file(path)
    code = hashlib.sha256(b"\n".join(path.read_bytes().splitlines())).hexdigest()
    return ModelChoice(model.__name__, model, code=code, idle=SIZE_KEYS)
