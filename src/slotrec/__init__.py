"""Train and evaluate recommendation and click-through models from one YAML file."""

from typing import TYPE_CHECKING, Any

from slotrec.core import CheckpointError, ConfigError, DataError, Interrupted, Pass, SlotrecError, TrainingError
from slotrec.core.version import __version__

if TYPE_CHECKING:
    from slotrec.api import run

__all__ = [
    "CheckpointError",
    "ConfigError",
    "DataError",
    "Interrupted",
    "Pass",
    "SlotrecError",
    "TrainingError",
    "__version__",
    "run",
]


def __getattr__(name: str) -> Any:
    if name == "run":  # on demand, so that importing one room does not import them all
        from slotrec.api import run

        return run
    raise AttributeError(f"module 'slotrec' has no attribute {name!r}")
