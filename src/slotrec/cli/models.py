"""`slotrec models`: lists the built-in models by family, and then those that installed packages add."""

import json
import sys
import textwrap
from dataclasses import MISSING, fields, is_dataclass
from typing import Any

from slotrec.core import ConfigError
from slotrec.core.messages import quote, suggest
from slotrec.core.registry import (
    DEMO_NAMES,
    ESTIMATOR_NAMES,
    MODEL_FAMILIES,
    MODEL_GROUP,
    RECOMMENDER_NAMES,
    find_model,
    installed,
    recommender_name,
)
from slotrec.models.registry import BUILT_IN, model_class
from slotrec.recommenders.options import OPTIONS_BY_MODEL


def print_models(wanted: str | None) -> None:
    """Print a line for every model, or only for the `wanted` model or family, with the defaults of its options."""
    families = {"in_memory": ESTIMATOR_NAMES, "lists": RECOMMENDER_NAMES, **MODEL_FAMILIES}
    families |= {"demo": DEMO_NAMES, "installed": tuple(sorted(installed(MODEL_GROUP)))}
    selected = every = tuple(name for names in families.values() for name in names)
    if wanted is not None:
        model = find_model(wanted) or recommender_name(wanted) or wanted
        selected = tuple(name for name in every if name == model or name in families.get(wanted.lower(), ()))
        if not selected and wanted.lower() not in families:
            raise ConfigError(
                f"{quote(wanted)} is neither a model nor a family.\n{suggest(wanted, [*families, *every])}"
            )
    for family, names in families.items():
        if shown := [_describe(name, wanted is not None) for name in names if name in selected]:
            print(family, *shown, sep="\n")


def _describe(name: str, detailed: bool) -> str:
    try:
        model: Any = OPTIONS_BY_MODEL.get(name) or model_class(name)
    except ConfigError as error:
        if detailed:
            raise
        return f"  {name}: unusable, as {str(error).splitlines()[0]}"  # one broken package must not hide the others
    summary = f"  {name}: " + (model.__doc__ or "").strip().partition("\n")[0]
    if detailed and name in BUILT_IN:
        summary += f"\n    {sys.modules[model.__module__].__doc__}"  # which names the paper
    options, config = [], OPTIONS_BY_MODEL.get(name) or model.Config
    for option in fields(config) if detailed and is_dataclass(config) else ():
        default = option.default if option.default_factory is MISSING else option.default_factory()
        text = "REQUIRED" if default is MISSING else json.dumps(default, separators=(",", ":"), default=str)
        options.append(f"{option.name}={text}")
    return "\n".join(
        [summary, *textwrap.wrap("  ".join(options), 100, initial_indent="    ", subsequent_indent="    ")]
    )
