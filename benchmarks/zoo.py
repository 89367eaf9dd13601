"""Every recipe of examples/zoo, or those named, each on one thread. Validation rows choose; test rows are reported."""

import argparse
import json
import os
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import yaml
from harness import HERE, SLOTREC, output_of, print_table

RECIPES = {path.stem: path for path in sorted((HERE.parent / "examples" / "zoo").glob("*.yaml"))}
AFTER = {"textcnn_pretrain": "word2vec"}
SHOWN = re.compile(r"(\d+_|g)?auc|logloss|(pair_)?accuracy|spearman|known_pairs|(hr|recall|ndcg|mrr)@[12]0")


def rows_of(names: list[str], data: Path, seed: int) -> list[list[str]]:
    """They run one after another in one folder, so that each finds the checkpoints of those before."""
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            phases, started = yaml.safe_load(RECIPES[name].read_text())["phase"], time.perf_counter()
            keys = [f"workspace={data}", f"seed={seed}", *(f"phase.{phase['name']}.thread_num=1" for phase in phases)]
            output_of(
                [*SLOTREC, "run", RECIPES[name], "--summary", "out.json", *(f"-o{key}" for key in keys)], cwd=folder
            )
            test = json.loads(Path(folder, "out.json").read_text())["passes"][-1]
            figures = ", ".join(f"{key} {value:.4f}" for key, value in test["metrics"].items() if SHOWN.fullmatch(key))
            rows.append([name, figures, str(test["epoch"] + 1), f"{time.perf_counter() - started:.0f}"])
            print(*rows[-1], sep="  ", file=sys.stderr, flush=True)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds a folder for each data set")
    parser.add_argument("recipes", nargs="*", metavar="RECIPE")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="recipes at a time")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    if unknown := set(given.recipes) - set(RECIPES):
        parser.error(f"there is no recipe {', '.join(unknown)}; the choices are {', '.join(RECIPES)}")
    names = given.recipes or list(RECIPES)
    first = [AFTER[name] for name in names if name in AFTER]
    chains = [[AFTER[name], name] if name in AFTER else [name] for name in names if name not in first]
    with ThreadPoolExecutor(given.jobs) as pool:
        found = pool.map(lambda chain: rows_of(chain, given.folder.resolve(), given.seed), chains)
        print_table(["Recipe", "Test figures", "Epoch chosen", "Seconds"], [row for rows in found for row in rows])


if __name__ == "__main__":
    main()
