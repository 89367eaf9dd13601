"""How much of a training step runs on one thread only, and what that allows on more cores than there are here.

All times are the threads' own processor times, so threads may outnumber cores. Serial time is all that the main thread
does outside the step threads' work, metrics included, and within that work all but kernels, since Python holds the GIL.
A step is taken to last that long, plus the kernels of its slowest thread. Parsing is left out, as any number of
threads do it. Beside the steps, one thread cuts batches, and a quarter of the threads deduplicate them.
"""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from harness import HERE, LAYOUTS, arguments, clicks, print_table

import slotrec
from slotrec.data.shuffle import ShuffleWindow
from slotrec.kernels.jit import Kernel
from slotrec.kernels.threads import ThreadPool
from slotrec.training import Trainer
from slotrec.training.loop import THREADS_PER_PLANNER
from slotrec.training.step import compute
from slotrec.training.step.base import BaseStepper

MANY = 16


@contextmanager
def clocks(threads: int) -> Iterator[Counter[str]]:
    """Seconds "alone", in "shared" kernels, in the "slowest" threads' of those, to "cut" and to "prepare"."""
    own, spent, run = threading.local(), Counter[str](), ThreadPool.run

    def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def twin(*arguments: Any, **keywords: Any) -> Any:
            started = time.thread_time()
            result = function(*arguments, **keywords)
            spent[name] += time.thread_time() - started
            return result

        return twin

    def call(kernel: Kernel[..., Any], *arguments: Any) -> Any:
        started = time.thread_time()
        result = kernel.compiled(*arguments)
        own.kernels = getattr(own, "kernels", 0) + time.thread_time() - started
        return result

    def run_timed(self: ThreadPool, work: Callable[[int], Any], count: int) -> list[Any]:
        def part(number: int) -> tuple[Any, float, float]:
            own.kernels, started = 0, time.thread_time()
            return work(number), time.thread_time() - started, own.kernels

        if count == 1:
            return run(self, work, count)
        results, seconds, kernels = zip(*run(self, part, count), strict=True)
        spent["alone"] += sum(seconds[1:]) - sum(kernels)  # the first is the main thread
        spent["shared"] += sum(kernels)
        spent["slowest"] += max(kernels)
        return list(results)

    with ExitStack() as stack:
        for owner, name, twin in (
            (Trainer, "_advance", timed("alone", Trainer._advance)),
            (ThreadPool, "run", run_timed),
            (Kernel, "__call__", call),
            (ShuffleWindow, "cut", timed("cut", ShuffleWindow.cut)),
            (BaseStepper, "prepare", timed("prepare", BaseStepper.prepare)),
            (compute, "usable_cores", lambda: threads),
        ):
            stack.enter_context(patch.object(owner, name, twin))
        yield spent


def times(model: str, log: Path, batch: int, threads: int) -> Counter[str]:
    keys = {"workspace": str(log), "mode": "train", "dataset.train.batch_size": batch}
    with clocks(threads) as spent:
        slotrec.run(HERE / f"jobs/{model}.yaml", keys | {"runner.train.save_checkpoint_path": None})
    return spent


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--batches", type=int, nargs="+", default=[1024, 4096, 8192])
    parser.add_argument("--models", nargs="+", choices=LAYOUTS, default=["dnn", "deepfm", "fm"])
    args, lines = parser.parse_args(), []
    logging.getLogger("slotrec").setLevel(logging.ERROR)
    for model in args.models:
        for batch in args.batches:
            log = clicks(args.data, LAYOUTS[model], args.rows)
            few, many = (times(model, log, batch, threads) for threads in (2, MANY))
            shares = (f"{own['alone'] / (own['alone'] + own['shared']):.1%}" for own in (few, many))
            one_core = few["alone"] + few["shared"] + few["cut"] + few["prepare"]
            projected = max(
                many["alone"] + many["slowest"], many["cut"], many["prepare"] / (MANY // THREADS_PER_PLANNER)
            )
            gains = (f"{one_core / seconds:.1f}" for seconds in (projected, many["slowest"]))
            lines.append([model, f"{batch:,}", *shares, *gains])
    header = ["Model", "Batch", "Serial share with 2 threads", f"With {MANY}", f"Speed-up projected for {MANY} cores"]
    print_table([*header, "With nothing serial"], lines)


if __name__ == "__main__":
    main()
