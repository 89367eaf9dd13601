"""slotrec beside its peers: one epoch from text files to updated weights, then a test pass.

Each round runs every system once, in turn, with the round's number as the seed. Speeds are
medians, a ratio is the median of the rounds' own ratios, and AUCs are means.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from statistics import mean, median
from typing import Any

from harness import HERE, LAYOUTS, arguments, clicks, output_of, print_table, run_slotrec

Figures = dict[str, float]


def one_round(model: str, seed: int, args: Any) -> dict[str, Figures]:
    log = clicks(args.data, LAYOUTS[model], args.rows)
    overrides = (f"workspace={log}", f"seed={seed}", f"runner.train.precision={args.precision}")
    (train, test), _ = run_slotrec(HERE / f"{model}.yaml", *overrides)
    found = {"slotrec": {"rows_per_s": train["rows"] / train["seconds"], "auc": test["metrics"]["auc"]}}
    peer = [sys.executable, HERE / "peer_torch.py", "--model", model, "--seed", seed]
    peer += ["--bf16"] * (args.precision == "bf16")
    found["plain PyTorch"] = json.loads(output_of([*peer, "train", log]))
    if model != "fm":
        found["matrix products alone"] = json.loads(output_of([*peer, "limit"]))
    if args.paddlerec:
        python, source = args.paddlerec
        small = clicks(args.data, LAYOUTS[model], args.rows // 10)
        command = [python, HERE / "peer_paddlerec.py", source, small, "--model", model]
        found["PaddleRec 1.8.5"] = json.loads(output_of(command))
    return found


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--models", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--paddlerec", nargs=2, type=Path, metavar=("PYTHON", "SOURCE"), help="see peer_paddlerec.py")
    args = parser.parse_args()
    results: dict[tuple[str, str], list[Figures]] = defaultdict(list)
    for seed in range(args.rounds):
        for model in args.models:
            found = one_round(model, seed, args)
            print(f"round {seed}, {model}: {json.dumps(found)}", file=sys.stderr)
            for system, figures in found.items():
                results[model, system].append(figures)
    table = []
    for (model, system), rounds in results.items():
        speeds = [figures["rows_per_s"] for figures in rounds]
        ratios = [ours["rows_per_s"] / speed for ours, speed in zip(results[model, "slotrec"], speeds, strict=True)]
        ratio = "" if system == "slotrec" else f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        auc = f"{mean(figures['auc'] for figures in rounds):.4f}" if "auc" in rounds[0] else ""
        table.append([model, system, f"{median(speeds):,.0f}", ratio, auc])
    print_table(["Model", "System", "Rows/s", "slotrec's speed over it", "Test AUC"], table)


if __name__ == "__main__":
    main()
