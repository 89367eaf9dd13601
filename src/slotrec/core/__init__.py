"""The words that every room speaks. Importing them loads neither Numba nor torch."""

from slotrec.core.batch import Bags, Batch, Ragged
from slotrec.core.errors import CheckpointError, ConfigError, DataError, Interrupted, SlotrecError, TrainingError
from slotrec.core.passes import Pass
from slotrec.core.schema import DenseSlot, Schema, TableSpec, Unpooled
from slotrec.core.vocabulary import Choices, Vocabulary

__all__ = [
    "Bags",
    "Batch",
    "CheckpointError",
    "Choices",
    "ConfigError",
    "DataError",
    "DenseSlot",
    "Interrupted",
    "Pass",
    "Ragged",
    "Schema",
    "SlotrecError",
    "TableSpec",
    "TrainingError",
    "Unpooled",
    "Vocabulary",
]
