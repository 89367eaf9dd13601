"""Where the processor time of a training pass and of a scoring pass goes, by the clocks of the threads.

Each kernel's time is added to its package's part. What is left is Python, NumPy, torch and the operating system.
The headroom is how many times as fast a pass would be if only its kernels took time, and kept all cores busy.
"""

import logging
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from harness import HERE, LAYOUTS, arguments, clicks, print_table, spread

from slotrec.api import load_config
from slotrec.api.jobs import run_job
from slotrec.core.cpu_count import usable_cores
from slotrec.kernels.jit import Kernel
from slotrec.training import Callback

PARTS = {  # by the start of a kernel's full name; the first match counts
    "slotrec.data.formats": "Parsing",
    "slotrec.embeddings.lookup": "Deduplication",
    "slotrec.embeddings.optimizers._update_flat": "Dense update",
    "slotrec.embeddings": "Tables",
    "slotrec.kernels": "Matrix products",
    "": "Other kernels",
}


class Clocks(Callback):
    """Collects the figures of one model's passes."""

    def __init__(self) -> None:
        self.passes: dict[str, list[list[float]]] = defaultdict(list)

    @contextmanager
    def around_pass(self, _: Any, plan: Any, state: Any) -> Iterator[None]:
        spent, started, cpu_started = Counter[str](), time.perf_counter(), time.process_time()

        def call(kernel: Kernel[..., Any], *given: Any) -> Any:
            function, before = kernel.compiled, time.thread_time()
            result = function(*given)
            seconds, name = time.thread_time() - before, f"{function.__module__}.{function.__name__}"
            spent[next(part for start, part in PARTS.items() if name.startswith(start))] += seconds
            return result

        with patch.object(Kernel, "__call__", call):
            yield
        cpu, seconds = time.process_time() - cpu_started, time.perf_counter() - started
        shares = (own / cpu for own in (*(spent[part] for part in PARTS.values()), cpu - spent.total()))
        headroom = usable_cores() * seconds / spent.total()
        kind = f"training, {plan.compute.precision}" if plan.training else "scoring"
        self.passes[kind].append([state.metrics.rows / seconds, cpu / seconds, headroom, *shares])


def measure(model: str, log: Path, rounds: int) -> dict[str, list[list[float]]]:
    keys, clocks = {"workspace": str(log), "dataset.test.data_path": str(log / "train")}, Clocks()
    runs: list[dict[str, str]] = [{"runner.train.precision": "fp32"}]
    if model in ("dnn", "deepfm"):
        runs.append({"runner.train.precision": "bf16", "mode": "train"})  # scoring is always in fp32
    for more in runs * rounds:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            run_job(load_config(HERE / f"jobs/{model}.yaml", keys | more), callbacks=[clocks])
    return clocks.passes


def main() -> None:
    args, lines, scoring = arguments(__doc__).parse_args(), [], []
    logging.getLogger("slotrec").setLevel(logging.ERROR)
    for model, layout in LAYOUTS.items():
        passes = measure(model, clicks(args.data, layout), args.rounds)
        for kind, rounds in passes.items():
            speed, busy, headroom, *shares = np.median(rounds, axis=0)
            lines.append(
                [model, kind, f"{speed:,.0f}", f"{busy:.1f}", *map("{:.0%}".format, shares), f"{headroom:.1f}"]
            )
        pairs = zip(passes["scoring"], passes["training, fp32"], strict=True)
        scoring.append([model, spread([scored[0] / trained[0] for scored, trained in pairs])])
    print_table(["Model", "Pass", "Rows/s", "Cores busy", *PARTS.values(), "The rest", "Headroom"], lines)
    print_table(["Model", "Scoring over training in fp32"], scoring)


if __name__ == "__main__":
    main()
