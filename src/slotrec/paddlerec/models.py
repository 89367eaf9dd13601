"""A PaddleRec config names a file of Paddle code. Its folder tells which built-in model is meant."""

import re
from pathlib import Path

from slotrec.models.catalog import BUILT_IN
from slotrec.training import ModelChoice

_PADDLE_IMPORT = re.compile(rb"^\s*(import|from)\s+paddle(rec)?\b", re.MULTILINE)

# The originals keep one table for all slots, and those on feat_idx sum their loss over the batch.
_SUMMED_LOSS = {"deepfm": True, "dnn": False, "fm": True, "logistic_regression": True}


def is_paddle_code(path: Path) -> bool:
    return _PADDLE_IMPORT.search(path.read_bytes()) is not None


def stock_model(path: Path) -> ModelChoice | None:
    name = path.absolute().resolve().parent.name
    if path.name != "model.py" or name not in _SUMMED_LOSS:
        return None
    return ModelChoice(name, BUILT_IN[name], {"share_ids": True}, "sum" if _SUMMED_LOSS[name] else "mean")
