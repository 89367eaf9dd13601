"""What is fitted on the training rows beforehand, or taken from a checkpoint: the transform and the vocabulary."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from slotrec.checkpoint import Checkpoint, Shelf, open_checkpoints
from slotrec.config import Job, Runner
from slotrec.core import CheckpointError, Vocabulary
from slotrec.core.remote import AnyPath
from slotrec.data import Source
from slotrec.models.chooser import Chooser
from slotrec.training.blueprint import Blueprint, ModelChoice, transform_of, vocabulary_of
from slotrec.training.feeds import Feed
from slotrec.training.vocabularies import count_items

if TYPE_CHECKING:
    from slotrec.features import Transform


T = TypeVar("T")
_CHOOSES = "the model chooses among items"


def held_share(runner: Runner) -> float | None:
    return runner.validation.holdout if runner.trains and runner.validation else None


def transform_for(
    job: Job, runner: Runner, feed: Feed, choice: ModelChoice, start: object, trained: Blueprint | None
) -> "Transform":
    """A run that resumes keeps its own. One that starts from other weights keeps what it can of theirs."""
    from slotrec.training.tabular import fitted, recipe_of

    recipe, earlier = recipe_of(job, feed.dataset, choice.model.labels), trained.transform if trained else None
    if isinstance(start, Shelf):
        if (own := _latest(start, transform_of)) and own.recipe.to_json() == recipe.to_json():
            return own
    elif trained is None and isinstance(start, AnyPath):
        earlier = transform_of(open_checkpoints(start)[-1])
    return fitted(job, feed, recipe, held_share(runner), earlier)


def vocabulary_for(
    job: Job, runner: Runner, source: Source, model: Chooser, start: object, trained: Blueprint | None
) -> Vocabulary:
    """A run that resumes keeps its own. One that goes on from a whole model adds to that model's."""
    if runner.periods:
        problem = "its items are counted once, so later periods' could never be chosen. Fine-tune on each instead."
        raise job.places.error(("runner", runner.name, "periods"), f"{_CHOOSES}, and {problem}")
    if not runner.trains:
        problem = "Paddle's weights do not tell what its items are. Fine-tune from them first."
        raise job.places.error(("runner", runner.name, "init_model_path"), f"{_CHOOSES}, and {problem}")
    if isinstance(start, Shelf) and (own := _latest(start, vocabulary_of)):
        return own
    earlier = trained.vocabulary if trained and runner.init_model_path else None
    return count_items(source, model.choices, job.config.seed, earlier)


def _latest(shelf: Shelf, part: Callable[[Checkpoint], T]) -> T | None:
    for path in reversed(shelf.contents()):
        with suppress(CheckpointError):  # resuming will tell
            return part(Checkpoint.open(path))
    return None
