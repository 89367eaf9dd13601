"""Names of the built-in models, and the entry points through which other packages add models and formats.

This module imports no torch. `slotrec.models.registry` turns a model's name into its class.
"""

from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any
from weakref import WeakValueDictionary

from slotrec.core.errors import ConfigError
from slotrec.core.messages import printable, quote, quote_all

MODEL_GROUP = "slotrec.models"
# Each built-in model is the one Model subclass in the file models/FAMILY/NAME.py.
MODEL_FAMILIES = {
    "rank": (
        "logistic_regression", "fm", "ffm", "dnn", "deepfm", "fnn", "deep_crossing", "pnn", "dcn", "dcn_v2", "nfm",
        "afm", "xdeepfm", "autoint", "fgcnn", "fibinet", "flen", "wide_deep", "dlrm", "finalmlp",
    ),
    "multitask": ("share_bottom", "mmoe", "ple", "esmm"),
    "sequence": ("din", "dien", "bst", "sasrec", "hstu"),
    "recall": (
        "word2vec", "fasttext", "gru4rec", "ssr", "gnn", "ncf", "youtube_dnn", "look-alike", "mind", "two_tower",
    ),
    "match": ("dssm", "match-pyramid", "multiview-simnet"),
    "content": ("tagspace", "textcnn", "textcnn_pretrain"),
    "rerank": ("listwise",),
    "tree": ("tdm",),
}  # fmt: skip
BUILT_IN_NAMES = tuple(name for names in MODEL_FAMILIES.values() for name in names)
ESTIMATOR_NAMES = ("blend", "lightgbm", "linear")  # fitted on all rows at once; see `slotrec.estimators`
# Fitted on a log in memory; see `slotrec.recommenders`.
RECOMMENDER_NAMES = ("two_stage", "popular", "own_items", "item_knn", "covisitation", "ease", "als", "content")
DEMO_NAMES = ("movie_recall", "movie_rank")  # PaddleRec's movie demo
MODELS_WITHOUT_LAYERS = ("logistic_regression", "fm", "ffm")
MULTI_LABEL_MODELS = ("dnn", *MODEL_FAMILIES["multitask"])
_CLASSES = WeakValueDictionary[str, type]()


def _normalize(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def built_in_name(written: str) -> str | None:
    """Return the name of the built-in model that `written` means, in any letter case, with dashes or underscores."""
    return {_normalize(name): name for name in (*BUILT_IN_NAMES, *ESTIMATOR_NAMES, *DEMO_NAMES)}.get(
        _normalize(written)
    )


def recommender_name(written: str) -> str | None:
    return name if (name := _normalize(written)) in RECOMMENDER_NAMES else None


def find_model(written: str) -> str | None:
    """Like `built_in_name`, but also find the models that installed packages add."""
    name = _normalize(written)
    return built_in_name(name) or (name if name in installed(MODEL_GROUP) else None)


def register_class(model: type) -> str:
    """Return a name under which a config of this process can refer to a model's class."""
    _CLASSES[name := f"class {model.__qualname__} at {id(model):x}"] = model
    return name


def registered_class(name: str) -> type | None:
    return _CLASSES.get(name)


@cache
def installed(group: str) -> dict[str, list[EntryPoint]]:
    """Return the group's entry points by name, in lower case with underscores. No package is imported."""
    found: dict[str, list[EntryPoint]] = {}
    for entry in entry_points(group=group):
        found.setdefault(_normalize(entry.name), []).append(entry)
    return found


def load_entry_point(group: str, name: str, base: type = object, built_in: Any = None) -> Any:
    """Return the subclass of `base` that an installed package registers as `name`, or else slotrec's `built_in` one.

    Raises ConfigError if the name is taken twice, the import fails, or the entry point is no such class.
    """
    entries = installed(group).get(_normalize(name), [])
    if not entries:
        return built_in
    packages = sorted(entry.dist.name for entry in entries if entry.dist)
    subject = f"the entry point {quote(name)} of group {group}"
    if built_in or len(entries) > 1:
        owners = quote_all(["slotrec", *packages] if built_in else packages)
        raise ConfigError(f"{subject} is defined by each of {owners}.\nUninstall a package, or rename its entry point.")
    advice = f"Correct or reinstall the package {quote_all(packages)}."
    try:
        loaded = entries[0].load()
    except Exception as error:
        cause = printable(f"{type(error).__name__}: {error}")
        raise ConfigError(f"importing {subject} failed with {cause}\n{advice}") from error
    if not (isinstance(loaded, type) and issubclass(loaded, base)):
        raise ConfigError(f"{subject} is {quote(entries[0].value)}, which is no {base.__name__} class.\n{advice}")
    return loaded
