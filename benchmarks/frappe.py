"""examples/frappe.yaml with the seeds 0, 1 and 2. Validation rows choose the epoch; test rows are reported."""

import argparse
from pathlib import Path
from statistics import mean

from harness import HERE, print_table, run_slotrec


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder of the Frappe files")
    config, folder = HERE.parent / "examples" / "frappe.yaml", parser.parse_args().folder.resolve()
    tests = [run_slotrec(config, f"workspace={folder}", f"seed={seed}")[0][-1] for seed in range(3)]
    figures = [(test["metrics"]["auc"], test["metrics"]["logloss"]) for test in tests]
    rows = [
        [str(seed), str(tests[seed]["epoch"]), f"{auc:.4f}", f"{loss:.4f}"] for seed, (auc, loss) in enumerate(figures)
    ]
    means = [f"{mean(column):.4f}" for column in zip(*figures, strict=True)]
    print_table(["Seed", "Best epoch", "Test AUC", "Test log loss"], [*rows, ["mean", "", *means]])


if __name__ == "__main__":
    main()
