"""Test AUC on public samples with the config of `slotrec init` untouched, beside a tuned logistic regression's."""

import argparse
import tempfile
from pathlib import Path
from statistics import mean

from harness import SLOTREC, output_of, print_table, run_slotrec

# Each set's files, its label, and the test AUC of scikit-learn's logistic regression on one-hot fields.
SETS = {
    "criteo": ("{}.txt.gz", "0", 0.7608),
    "criteo_45k": ("{}.tsv.gz", "label", 0.7285),
    "avazu": ("{}.csv.gz", "click", 0.6853),
    "avazu_15k": ("{}.csv.gz", "click", 0.7031),
    "census_income": ("{}.csv.gz", "41", 0.9448),
    "frappe": ("frappe.{}.libfm.gz", None, 0.9377),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="it has a folder for each set")
    parser.add_argument("--seeds", type=int, default=3)
    args, table = parser.parse_args(), []
    for name, (files, label, floor) in SETS.items():
        train, test = (args.folder.resolve() / name / files.format(part) for part in ("train", "test"))
        with tempfile.TemporaryDirectory() as folder:
            config = Path(folder, "job.yaml")
            output_of(
                [*SLOTREC, "init", train, "--test", test, "--out", config, *(["--label", label] if label else [])]
            )
            aucs = [run_slotrec(config, f"seed={seed}")[0][-1]["metrics"]["auc"] for seed in range(args.seeds)]
        spread = f"{mean(aucs):.4f} ({min(aucs):.4f} to {max(aucs):.4f})"
        table.append([name, f"{aucs[0]:.4f}", spread, f"{floor:.4f}"])
    print_table(["Data", "Test AUC", f"Over {args.seeds} seeds", "Logistic regression"], table)


if __name__ == "__main__":
    main()
