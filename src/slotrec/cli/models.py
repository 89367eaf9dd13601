"""`slotrec models`."""

import json
import textwrap
from dataclasses import asdict

from slotrec.models.catalog import BUILT_IN


def print_models() -> None:
    for name, model in BUILT_IN.items():
        print(f"{name}: {(model.__doc__ or '').splitlines()[0]}")
        options = (f"{key}={json.dumps(value, separators=(',', ':'))}" for key, value in asdict(model.Config()).items())
        print(textwrap.fill("  ".join(options), 100, initial_indent="    ", subsequent_indent="    "))
