"""All that defines a network apart from its weights. A checkpoint stores it."""

import dataclasses
import logging
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Self

import torch
from pydantic import TypeAdapter, ValidationError

from slotrec.checkpoint import Checkpoint
from slotrec.core import CheckpointError, ConfigError, Schema, TableSpec, Vocabulary
from slotrec.core.wording import quote
from slotrec.models import Model
from slotrec.models.chooser import Chooser

if TYPE_CHECKING:
    from slotrec.features import Transform

log = logging.getLogger("slotrec")

_torch_generator = threading.Lock()


@dataclass(frozen=True)
class ModelChoice:
    """A model class, with the defaults that follow from how the config named it.

    code: a digest of the file that defines it, if it is a user's. idle: keys that are known to have no effect on it.
    """

    name: str
    model: type[Model]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    loss_reduction: Literal["mean", "sum"] = "mean"
    code: str | None = None
    idle: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not dataclasses.is_dataclass(self.model.Config):
            raise ConfigError(
                f"the Config of model {quote(self.name)} is not a dataclass. Decorate it with @dataclass."
            )
        if self.model.forward is Model.forward:
            raise ConfigError(f"model {quote(self.name)} has no forward(self, inputs). Add one.")

    def is_same_model(self, other: Self) -> bool:
        return (self.name, self.code) == (other.name, other.code)


@dataclass(frozen=True)
class Blueprint:
    """`padding`, `hash_ids` and `transform` are here because rows must be read alike wherever the network is used.

    So is `log`: the keys of the dataset's interactions, sessions or text, under that name.
    """

    choice: ModelChoice
    options: Any
    schema: Schema
    padding: int | None
    hash_ids: bool
    transform: "Transform | None" = None
    vocabulary: Vocabulary | None = None
    log: Mapping[str, Any] | None = None

    def build(self, seed: int) -> Model:
        with _torch_generator, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            model = self.choice.model(self.options, self.schema)
        if not all(isinstance(name, str) and isinstance(spec, TableSpec) for name, spec in model.tables.items()):
            raise ConfigError(f"the tables of model {quote(self.choice.name)} must map names to TableSpec.")
        if self.vocabulary and isinstance(model, Chooser):
            model.adopt(self.vocabulary)
        return model

    def report_changed_code(self, checkpoint: Checkpoint) -> None:
        if checkpoint.manifest.get("model_code") not in (None, self.choice.code):
            warning = (
                "%s was trained with another version of the file of model %s. Check that the mathematics is the same."
            )
            log.warning(warning, checkpoint, quote(self.choice.name))

    def to_json(self) -> dict[str, Any]:
        return {
            "model": self.choice.name,
            "options": TypeAdapter(self.choice.model.Config).dump_python(self.options, mode="json"),
            "schema": self.schema.to_json(),
            "padding": self.padding,
            "hash_ids": self.hash_ids,
            **({"features": self.transform.to_json()} if self.transform else {}),
            **({"vocabulary": self.vocabulary.to_json()} if self.vocabulary else {}),
            **({"log": self.log} if self.log else {}),
        }

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, choice: ModelChoice) -> Self:
        """The class comes from the config: loading a checkpoint never runs code that it names."""
        stored = checkpoint.manifest["network"]
        if stored["model"] != choice.name:
            raise CheckpointError(
                f"{checkpoint}: the checkpoint is of model {quote(stored['model'])}, not {quote(choice.name)}.\n"
                "Correct the phase's model, or init_model_path."
            )
        try:
            return dataclasses.replace(
                cls.from_json(stored, choice), transform=transform_of(checkpoint), vocabulary=vocabulary_of(checkpoint)
            )
        except ValidationError as error:
            raise CheckpointError(
                f"{checkpoint}: the stored options no longer fit model {quote(choice.name)}: "
                f"{quote(error.errors()[0]['loc'][0])}.\nUse the model file that the checkpoint was trained with."
            ) from None

    @classmethod
    def from_json(cls, stored: dict[str, Any], choice: ModelChoice) -> Self:
        """Without its transform and its vocabulary."""
        options = TypeAdapter(choice.model.Config).validate_python(stored["options"])
        return cls(
            choice,
            options,
            Schema.from_json(stored["schema"]),
            stored["padding"],
            stored["hash_ids"],
            log=stored.get("log"),
        )


def transform_of(checkpoint: Checkpoint) -> "Transform | None":
    if not (stored := checkpoint.manifest["network"].get("features")):
        return None
    from slotrec.features import Transform

    arrays = checkpoint.read("features") if stored.get("known") else {}
    try:
        return Transform.from_json(stored, arrays)
    except CheckpointError as error:
        raise CheckpointError(f"{checkpoint}: {error}") from None


def vocabulary_of(checkpoint: Checkpoint) -> Vocabulary | None:
    if not (stored := checkpoint.manifest["network"].get("vocabulary")):
        return None
    arrays = checkpoint.read("vocabulary")
    try:
        return Vocabulary.from_json(stored, arrays)
    except CheckpointError as error:
        raise CheckpointError(f"{checkpoint}: {error}") from None


def differences(stored: Any, current: Any, name: str = "") -> list[str]:
    """Where two JSON values differ, in words. Keys that only one side has are from another version, and pass."""
    if isinstance(stored, dict) and isinstance(current, dict):
        shared = [key for key in current if key in stored]
        return [line for key in shared for line in differences(stored[key], current[key], f"{name}.{key}".lstrip("."))]
    return [] if stored == current else [f"{name} was {quote(stored)} and is now {quote(current)}"]
