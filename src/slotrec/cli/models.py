"""`slotrec models`."""

import json
import textwrap
from dataclasses import asdict

from slotrec.core import ConfigError
from slotrec.core.wording import quote, suggest
from slotrec.core.zoo import FAMILIES, NAMES, built_in_name
from slotrec.models.catalog import BUILT_IN


def print_models(wanted: str | None) -> None:
    if not (chosen := NAMES if wanted is None else FAMILIES.get(wanted.lower()) or {built_in_name(wanted)} - {None}):
        problem = f"{quote(wanted)} is neither a built-in model nor a family."
        raise ConfigError(f"{problem}\n{suggest(str(wanted), [*FAMILIES, *NAMES])}")
    for family, names in FAMILIES.items():
        for number, name in enumerate(name for name in names if name in chosen):
            model = BUILT_IN[name]
            print(*[f"{family}\n"] * (not number), f"  {name}: {(model.__doc__ or '').splitlines()[0]}", sep="")
            if wanted:
                options = (f"{k}={json.dumps(v, separators=(',', ':'))}" for k, v in asdict(model.Config()).items())
                print(textwrap.fill("  ".join(options), 100, initial_indent="    ", subsequent_indent="    "))
