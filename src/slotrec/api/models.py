"""What a phase's `model` means: a built-in name, a Python file, or the path of a PaddleRec model."""

import hashlib
import logging
import os
from collections.abc import Callable
from pathlib import Path

from slotrec.config import Job, Phase
from slotrec.core.wording import listing, printable, quote, suggest
from slotrec.models.catalog import BUILT_IN, load_model_file
from slotrec.paddlerec import is_paddle_code, stock_model
from slotrec.training import ModelChoice

log = logging.getLogger("slotrec")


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
    if name in BUILT_IN:
        return ModelChoice(name, BUILT_IN[name])
    if not name.endswith(".py"):
        problem = f"{quote(phase.model)} is neither a built-in model nor a .py file."
        raise job.places.error(key, f"{problem}\n{suggest(Path(name).name, BUILT_IN)}")
    written = Path(phase.model)
    path = next(filter(os.path.isfile, (written, job.folder / written)), None)
    if path and not is_paddle_code(path):
        model = load_model_file(path)
        return ModelChoice(
            model.__name__, model, code=hashlib.sha256(b"\n".join(path.read_bytes().splitlines())).hexdigest()
        )
    if choice := stock_model(path or written):
        unused = " The file's own code is not run, so changes made to it have no effect." if path else ""
        notice = "%s: %s is PaddleRec's %s: using the built-in model of that name.%s"
        log.warning(notice, job.places.of(*key), printable(str(written)), choice.name, unused)
        return choice
    problem = "is Paddle code, which slotrec cannot run" if path else "does not exist"
    raise job.places.error(
        key,
        f"the model file {printable(str((path or written).absolute()))} {problem}.\n"
        f"Name a file with a slotrec Model, or a built-in model: {listing(BUILT_IN)}.",
    )
