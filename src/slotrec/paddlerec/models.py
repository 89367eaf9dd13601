"""A PaddleRec config names a file of Paddle code. If that is stock, its folder tells which built-in model is meant."""

from pathlib import Path
from typing import Any, Literal

from slotrec.models.catalog import BUILT_IN
from slotrec.paddlerec.fingerprints import STOCK, fingerprint
from slotrec.paddlerec.zoo import NEWER, SIZE_KEYS, defaults_of, idle_keys, namesake, sums_its_loss
from slotrec.training import ModelChoice


def stock_model(path: Path, options: dict[str, Any]) -> ModelChoice | None:
    if (name := namesake(path)) is None or name not in BUILT_IN:
        return None
    reduction: Literal["mean", "sum"] = "sum" if sums_its_loss(name, path) else "mean"
    return ModelChoice(
        name, BUILT_IN[name], defaults_of(name, path, options), reduction, idle=(*idle_keys(name), *SIZE_KEYS)
    )


def changed_file(path: Path, name: str) -> Path | None:
    """The first of a model's files that exists and is not one that PaddleRec released. 2.x has its layers in net.py."""
    files = list(map(path.with_name, (*NEWER, "net.py"))) if path.name in NEWER else [path]
    return next((file for file in files if file.is_file() and fingerprint(file) not in STOCK.get(name, ())), None)
