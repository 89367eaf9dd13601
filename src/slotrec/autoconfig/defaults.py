"""Chooses training settings from the size of the data. docs/start/init.md gives the reasons."""

import math
from typing import Any

from slotrec.autoconfig.base import DataProfile, InitOptions
from slotrec.core.cpu_count import usable_cores
from slotrec.core.registry import ESTIMATOR_NAMES, MODEL_FAMILIES, MODELS_WITHOUT_LAYERS, built_in_name

_MIN_HOLDOUT_ROWS, _TINY_ROWS, _SMALL_ROWS, _LARGE_ROWS = 100, 20_000, 50_000, 500_000
_MAX_HELD_OUT, _MIN_REFIT_SHARE = 100_000, 0.05
_CACHED_IDS, _SHUFFLED_IDS, _SORTED_IDS = 12_000_000, 4_000_000, 100_000_000  # the most ids kept in memory
_BLENDED_VALUES, _ESTIMATOR_HOLDOUT = 12_000_000, 0.2
_ROWS_PER_CORE, _MIN_STEPS = 512, 250  # a batch grows with the cores while an epoch keeps enough steps
_SHALLOW = (*MODELS_WITHOUT_LAYERS, "afm")


def estimator_for(options: InitOptions, labels: int, rows: int, values_per_row: float) -> str | None:
    """Return the model for a table if that is an estimator: the one that was named, or `blend` if the rows fit."""
    if options.model:
        return name if (name := built_in_name(options.model)) in ESTIMATOR_NAMES else None
    fits = rows < _LARGE_ROWS and rows * values_per_row <= _BLENDED_VALUES
    return "blend" if labels == 1 and (options.minutes is not None or (fits and not options.neural)) else None


def buckets_for(rows: int) -> int:
    return _power_of_two(rows ** (1 / 3) / 2, 4, 64)


def min_count_for(rows: int) -> int:
    if rows < _SMALL_ROWS:
        return 1
    return 2 if rows < _LARGE_ROWS else 5


def dataset_keys(profile: DataProfile) -> dict[str, Any]:
    """Choose the batch size, the shuffle buffer and caching. Sorted rows get a buffer for all of them, if they fit."""
    rows, width = profile.rows, max(profile.ids_per_row, 1)
    buffer = _power_of_two(_SHUFFLED_IDS / width, 1 << 14, 1 << 18)
    if profile.sorted_by_label:
        buffer = _power_of_two(min(2 * rows, _SORTED_IDS / width), buffer, 1 << 30)
    largest = _power_of_two(min(_ROWS_PER_CORE * usable_cores(), rows / _MIN_STEPS), 2048, 8192)
    keys = {"batch_size": _power_of_two(rows / 30, 16, largest), "shuffle_buffer": buffer}
    return keys | ({"cache": True} if rows * width <= _CACHED_IDS else {})


def hyper_parameters(profile: DataProfile, model: str) -> dict[str, Any]:
    """Choose the optimisers and the model's size."""
    small, width = profile.rows < _SMALL_ROWS, max(profile.ids_per_row, 1)
    if small:
        rate, beta = 0.02, 0.1
        dim, layers = (4, [16]) if profile.rows < _TINY_ROWS else (8, [64, 32])
    else:
        rate, beta = round(min(0.3 / width**0.5, 0.1), 3), max(round(width / 5), 1)
        dim, layers = 16, [256, 128]
    keys: dict[str, Any] = {
        "optimizer": {"class": "Adam", "learning_rate": 0.003 if small or model in _SHALLOW else 0.001},
        "sparse_optimizer": {"class": "FTRL", "learning_rate": rate, "beta": beta},
    }
    if model != "logistic_regression":
        keys["sparse_feature_dim"] = dim
    if model in (*ESTIMATOR_NAMES, *MODEL_FAMILIES["rank"]) and model not in (*_SHALLOW, "deep_crossing", "autoint"):
        keys["fc_sizes"] = layers
    return keys | dict(profile.model_options)


def validation_keys(profile: DataProfile) -> dict[str, Any] | None:
    """Choose the holdout and early stopping. None if there are too few rows to hold any out."""
    if (rows := profile.rows) < _MIN_HOLDOUT_ROWS:
        return None
    by_time = profile.split_time is not None or profile.in_time_order
    holdout = float(f"{min(_ESTIMATOR_HOLDOUT if profile.estimator else 0.1, _MAX_HELD_OUT / rows):.1g}")
    held_out: dict[str, Any] = {"last_share" if by_time else "holdout": holdout}
    if profile.estimator or (
        by_time and holdout >= _MIN_REFIT_SHARE
    ):  # the latest rows are the most like those to come
        held_out["refit"] = True
    return held_out | {"patience": 1 if rows >= _LARGE_ROWS else 3, "decay_factor": 0.3}


def _power_of_two(value: float, low: int, high: int) -> int:
    return min(max(1 << round(math.log2(max(value, 1))), low), high)
