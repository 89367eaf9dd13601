"""What awkward shapes of data cost: many small files beside few large ones, and a table with 2,000 columns."""

import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from harness import SLOTREC, arguments, output_of, print_table, spread
from pyarrow import csv

ROWS, FEW, MANY = 100_000, 10, 5000
WIDE_ROWS, WIDE_COLUMNS = 10_000, 2000
DEEPFM = "--label", "click", "--model", "deepfm"


def clicks(rows: int, columns: int) -> pa.Table:
    """Half of the columns hold words and half numbers. The first two decide the clicks."""
    random = np.random.default_rng(0)
    words = np.array([f"w{chr(97 + number % 26)}{chr(97 + number // 26)}" for number in range(100)])
    codes, numbers = random.integers(100, size=(columns // 2, rows)), random.normal(size=(columns // 2, rows)).round(3)
    label = random.random(rows) < 1 / (1 + np.exp(codes[0] % 2 - numbers[0]))
    named = {f"word{n}": words[each] for n, each in enumerate(codes)} | {f"x{n}": x for n, x in enumerate(numbers)}
    return pa.table({"click": label.astype(int), **named})


def seconds(folder: Path, *command: str) -> float:
    started = time.perf_counter()
    output_of([*SLOTREC, *command], cwd=folder)
    return time.perf_counter() - started


def small_files(folder: Path, rounds: int) -> list[list[str]]:
    rows = clicks(ROWS, 10)
    for count in (FEW, MANY):
        (folder / str(count)).mkdir()
        for number in range(count):
            csv.write_csv(rows.slice(number * ROWS // count, ROWS // count), folder / f"{count}/{number:05}.csv")
    seconds(folder, "init", str(FEW), *DEEPFM)
    commands = {
        "init": lambda data: ("init", data, *DEEPFM, "--out", "other.yaml", "--overwrite"),
        "run": lambda data: ("run", "job.yaml", f"-odataset.train.data_path={data}", "-orunner.train.epochs=2"),
        "predict": lambda data: ("predict", "model", data, "--out", "scores.csv"),
    }
    lines = []
    for name, command in commands.items():
        times = np.array([[seconds(folder, *command(str(count))) for count in (FEW, MANY)] for _ in range(rounds)])
        lines.append([name, *(f"{each:.1f}" for each in np.median(times, 0)), spread(list(times[:, 1] / times[:, 0]))])
    return lines


def wide_table(folder: Path) -> list[list[str]]:
    csv.write_csv(clicks(WIDE_ROWS, WIDE_COLUMNS), folder / "wide.csv")
    commands = [
        ("init", "wide.csv", *DEEPFM, "--overwrite"),
        ("run", "job.yaml", "-orunner.train.epochs=1"),
        ("report", "job.yaml", "--data", "wide.csv"),
    ]
    return [[command[0], f"{seconds(folder, *command):.1f}"] for command in commands]


def main() -> None:
    args = arguments(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        header = ["Command", f"{FEW} files, s", f"{MANY:,} files, s", "Ratio"]
        print_table(header, small_files(Path(folder), args.rounds))
        print_table(["Command", f"{WIDE_COLUMNS:,} columns, s"], wide_table(Path(folder)))


if __name__ == "__main__":
    main()
