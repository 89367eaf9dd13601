"""Tables: training speed beside slot text, the three commands beside DeepCTR-Torch, and memory as rows grow."""

import json
import shutil
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean, median

import yaml
from harness import HERE, SLOTREC, arguments, clicks, output_of, peak_of, print_table, run_slotrec, spread

TO_PARQUET = """
import sys, pyarrow as pa, pyarrow.csv as csv, pyarrow.parquet as pq
types = {f"C{i}": pa.string() for i in range(1, 27)}
pq.write_table(csv.read_csv(sys.argv[1], convert_options=csv.ConvertOptions(column_types=types)), sys.argv[2])
"""
FEATURES = {
    **{f"I{i}": {"type": "numeric", "missing_flag": False} for i in range(1, 14)},
    **{f"C{i}": "categorical" for i in range(1, 27)},
}


def files_of(data: Path, rows: int) -> dict[str, Path]:
    """The training rows in one file of each format, and the test rows as CSV."""
    folder = clicks(data, "csv", rows)
    files = {"CSV": folder / "train.csv", "Parquet": folder / "train.parquet", "test": folder / "test/part-000"}
    if not files["Parquet"].exists():
        join(sorted((folder / "train").iterdir()), files["CSV"])
        output_of([sys.executable, "-c", TO_PARQUET, files["CSV"], files["Parquet"]])
    return files


def join(parts: list[Path], out: Path) -> None:
    with out.open("wb") as joined:
        for number, part in enumerate(parts):
            with part.open("rb") as file:
                file.readline() if number else None
                shutil.copyfileobj(file, joined)


def train(model: str, dataset: dict[str, object]) -> tuple[float, float, float]:
    """Rows a second in one epoch, the seconds of the whole command, and its peak MiB."""
    config = yaml.safe_load((HERE / "jobs/dnn.yaml").read_text())
    config |= {"mode": "train", "dataset": [{"name": "train", "batch_size": 1024, **dataset}]}
    config |= {"phase": [{"name": "train", "model": model}], "runner": [{"name": "train", "precision": "fp32"}]}
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "job.yaml")).write_text(yaml.safe_dump(config, sort_keys=False))
        started, ((result,), peak) = time.perf_counter(), run_slotrec(path)
    return result["rows"] / result["seconds"], time.perf_counter() - started, peak


def table(path: Path) -> dict[str, object]:
    return {"data_path": str(path), "label": "click", "features": FEATURES}


def speed(data: Path, rounds: int) -> None:
    files, slots = files_of(data, 1_000_000), yaml.safe_load((HERE / "jobs/dnn.yaml").read_text())["dataset"][0]
    datasets = {"slot text": {**slots, "data_path": str(clicks(data, "dnn") / "train")}}
    datasets |= {name: table(files[name]) for name in ("CSV", "Parquet")}
    lines = []
    for model in ("dnn", "deepfm", "fm"):
        runs = [{name: train(model, dataset) for name, dataset in datasets.items()} for _ in range(rounds)]
        for name in datasets:
            ratio = spread([run[name][0] / run["slot text"][0] for run in runs]) * (name != "slot text")
            rate, seconds = (median(run[name][figure] for run in runs) for figure in (0, 1))
            lines.append([model, name, f"{rate:,.0f}", ratio, f"{seconds:.1f}"])
    print_table(["Model", "Input", "Rows/s", "Over slot text", "Whole command, s"], lines)


def memory(data: Path) -> None:
    files, lines = files_of(data, 100_000), []
    with tempfile.TemporaryDirectory(dir=data) as folder:
        for times in (5, 50):  # the same rows again and again, so that the tables stay the same
            join([files["CSV"]] * times, csv := Path(folder, "train.csv"))
            output_of([sys.executable, "-c", TO_PARQUET, csv, parquet := Path(folder, "train.parquet")])
            peaks = [train("deepfm", table(path))[2] for path in (csv, parquet)]
            peaks.append(
                peak_of([*SLOTREC, "init", csv, "--label", "click", "--model", "deepfm", "--overwrite"], folder)
            )
            if times == 5:
                peak_of([*SLOTREC, "run", "job.yaml", "-o", "runner.train.epochs=1"], folder)
            peaks.append(peak_of([*SLOTREC, "predict", "model", csv, "--out", "out.csv"], folder))
            lines.append([f"{times * 100_000:,}", *(f"{peak:,.0f}" for peak in peaks)])
    print_table(["Rows", "Training on CSV", "On Parquet", "`init`", "`predict`"], lines)


def whole(data: Path, rounds: int, python: str | None) -> None:
    files, runs = files_of(data, 1_000_000), {}
    systems = {
        "slotrec: `init`, `run`, `predict`": [
            [*SLOTREC, "init", files["CSV"], "--label", "click", "--test", files["test"]],
            [*SLOTREC, "run", "job.yaml", "--summary", "out.json"],
            [*SLOTREC, "predict", "model", files["test"], "--out", "out.csv"],
        ]
    }
    systems |= (
        {"DeepCTR-Torch": [[python, HERE / "peers/peer_deepctr.py", files["CSV"], files["test"], "out.csv"]]}
        if python
        else {}
    )
    for _ in range(rounds):
        for name, commands in systems.items():
            with tempfile.TemporaryDirectory() as folder:
                started, peak = time.perf_counter(), max(peak_of(command, folder) for command in commands)
                seconds, summary = time.perf_counter() - started, Path(folder, "out.json")
                found = (
                    json.loads(summary.read_text())["passes"][-1]["metrics"]
                    if summary.exists()
                    else json.loads(Path(folder, "log").read_text().splitlines()[-1])
                )
                runs.setdefault(name, []).append((seconds, peak, found["auc"]))
    lines = []
    for name, own in runs.items():
        seconds, peaks, aucs = zip(*own, strict=True)
        lines.append([name, f"{median(seconds):,.0f}", f"{median(peaks):,.0f}", f"{mean(aucs):.4f}"])
    print_table(["System", "Seconds", "Peak MiB", "Test AUC"], lines)


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("part", choices=["speed", "whole", "memory"])
    parser.add_argument("--deepctr", metavar="PYTHON", help="see peers/peer_deepctr.py")
    args = parser.parse_args()
    args.data.mkdir(parents=True, exist_ok=True)
    if args.part == "speed":
        speed(args.data, args.rounds)
    elif args.part == "whole":
        whole(args.data, args.rounds, args.deepctr)
    else:
        memory(args.data.resolve())
