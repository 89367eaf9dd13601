"""Thirty days of a drifting log, with bounded tables and without: rows, memory, and each day's AUC before training.

Each day 4% of the users and 10% of the items are replaced by new ones, and every row has a query
drawn from a long tail. All three, and the match of a user's and an item's kind, move the click rate.
"""

import json
import resource
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

import numpy as np
from harness import arguments, print_table

DAYS, ROWS, USERS, ITEMS = 30, 300_000, 100_000, 20_000
LIMITS = {"admit_count": 2, "decay": 0.8, "min_score": 0.05, "max_unseen": 7}


def effect(ids: np.ndarray, salt: int) -> np.ndarray:
    """A fixed number in [-1, 1) for each id."""
    mixed = (ids.astype(np.uint64) + np.uint64(salt)) * np.uint64(0x9E3779B97F4A7C15)
    return ((mixed ^ mixed >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9) >> np.uint64(40)) / 2**23 - 1


def write_log(root: Path) -> None:
    rng = np.random.default_rng(0)
    users, items = np.arange(USERS), np.arange(ITEMS)
    for day in range(1, DAYS + 1):
        for ids, share in ((users, 0.04), (items, 0.1)):
            ids[rng.random(ids.size) < share] += ids.size
        user, item = (ids[(ids.size * rng.random(ROWS) ** 3).astype(int)] for ids in (users, items))
        query = np.exp(rng.random(ROWS) * 27).astype(np.int64)
        match = effect(user % 20, 4) * effect(item % 30, 5)
        logit = effect(user, 1) + 1.2 * effect(item, 2) + 0.6 * effect(query, 3) + 1.5 * match - 1.5
        click = (rng.random(ROWS) < 1 / (1 + np.exp(-logit))).astype(int)
        rows = zip(click.tolist(), user.tolist(), item.tolist(), query.tolist(), strict=True)
        (folder := root / f"202601{day:02d}").mkdir(parents=True)
        lines = (f"click:{c} user:{u} age:{u % 20} item:{i} kind:{i % 30} query:{q}\n" for c, u, i, q in rows)
        (folder / "part").write_text("".join(lines))


def train(root: Path, limits: dict | None, seed: int) -> list[dict]:
    """For each day: its AUC before training, and the table's rows and the process's peak MiB after."""
    import slotrec

    days: list[dict] = []
    with TemporaryDirectory() as folder:

        def note_rows() -> None:
            (manifest,) = Path(folder).glob("2*/manifest.json")
            days[-1]["rows"] = json.loads(manifest.read_text())["tables"]["factors"]["rows"]
            days[-1]["memory"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

        def on_pass(result: slotrec.Pass) -> None:
            if not result.training:
                note_rows() if days else None
                days.append({"auc": result.metrics["auc"]})

        saving = {"save_checkpoint_path": folder, "keep_checkpoints": 1}
        config = {
            "seed": seed,
            "dataset": [
                {"name": "log", "data_path": root, "batch_size": 2048, "sparse_slots": "click user age item kind query"}
            ],
            "hyper_parameters": {"optimizer": {"class": "Adagrad"}, "fc_sizes": [64, 32], "table_limits": limits},
            "phase": [{"name": "log", "model": "deepfm"}],
            "runner": [{"name": "daily", "periods": {"start_day": 20260101}, **saving}],
        }
        slotrec.run(config, on_pass=on_pass)
        note_rows()
    return days


def main() -> None:
    args = arguments(__doc__).parse_args()
    if not (root := args.data.resolve() / "drift").exists():
        write_log(root.with_suffix(".partial"))
        root.with_suffix(".partial").rename(root)
    table = []
    for title, limits in (("unbounded", None), ("bounded", LIMITS)):
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
            runs = [pool.submit(train, root, limits, seed).result() for seed in range(args.rounds)]
        for day in (10, 20, 30):
            rows, memory = (mean(days[day - 1][key] for days in runs) for key in ("rows", "memory"))
            auc = mean(each["auc"] for days in runs for each in days[day - 9 : day])
            table.append([title, str(day), f"{rows:,.0f}", f"{memory:,.0f}", f"{auc:.4f}"])
    print_table(["Tables", "Day", "Rows", "Peak MiB", "AUC, mean of the last nine days"], table)


if __name__ == "__main__":
    main()
