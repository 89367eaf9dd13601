"""Train and evaluate recommendation and click-through models from one YAML file."""

from typing import TYPE_CHECKING, Any

from slotrec.core import CheckpointError, ConfigError, DataError, Interrupted, Pass, SlotrecError, TrainingError
from slotrec.core.version import __version__

if TYPE_CHECKING:
    from slotrec.api import run
    from slotrec.api.predictor import Predictor, fit, load

__all__ = [
    "CheckpointError",
    "ConfigError",
    "DataError",
    "Interrupted",
    "Pass",
    "Predictor",
    "SlotrecError",
    "TrainingError",
    "__version__",
    "fit",
    "load",
    "run",
]


def __getattr__(name: str) -> Any:
    if name == "run":  # on demand, so that importing one room does not import them all
        from slotrec.api import run

        return run
    if name in ("Predictor", "fit", "load"):
        from slotrec.api import predictor

        return getattr(predictor, name)
    raise AttributeError(f"module 'slotrec' has no attribute {name!r}")
