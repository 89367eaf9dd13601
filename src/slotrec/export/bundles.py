"""Making a bundle. It is published only once it has been opened, and has given the trainer's scores."""

import logging
import os
import time
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from slotrec.core import CheckpointError, ConfigError
from slotrec.core.wording import count, printable
from slotrec.export.folder import drafting
from slotrec.export.graphs import SHAPES, Graphs
from slotrec.export.tables import check_range, round_in_place, stored_table
from slotrec.export.tracing import not_exportable
from slotrec.serving.bundle import REFERENCE_TOP, Bundle, agree, gap
from slotrec.serving.format import FORMAT, MOST_DELTAS, Stored
from slotrec.serving.tensors import as_bytes
from slotrec.tables.frozen import Precision
from slotrec.training.blueprint import differences
from slotrec.training.prediction import NetworkScorer

log = logging.getLogger("slotrec")

REFERENCE_ROWS = 12


def export_bundle(
    scorer: NetworkScorer, out: Path, precision: Precision, source: Mapping[str, Any], base: Bundle | None = None
) -> Bundle:
    """It leaves the scorer's tables rounded to `precision`. `source` says where the weights are from."""
    tables, signature = scorer.network.tables, scorer.signature
    if base and (problem := unfit_base(scorer, out, precision, base)):
        raise ConfigError(f"{base} cannot be the base of a delta: {problem}.\nExport a full bundle, without --base.")
    for table in tables:
        check_range(table, precision)
    with drafting(out) as draft:
        stored = []
        for number, table in enumerate(tables):
            arrays = stored_table(table, precision, base.tables[number] if base else None)
            draft.add(f"table-{number}.safetensors", as_bytes(arrays))
            stored.append(arrays["ids"].shape[0])
            round_in_place(table, precision)
        draft.add("dense.onnx", [(graphs := Graphs(scorer)).dense()])
        if search := graphs.search():
            draft.add("query.onnx", [search[1]])
            draft.add("items.safetensors", as_bytes(search[2]))
        if signature.transform and signature.transform.known:
            draft.add("features.safetensors", as_bytes(signature.transform.arrays()))
        about = {
            "created": time.time_ns(), "source": source, "precision": precision, "signature": signature.to_json(),
            "base": base and {"id": base.id, "path": os.path.relpath(base.path.resolve(), out.resolve())},
            "tables": _specs(scorer), "rows": {table.group.name: len(table) for table in tables},
            "search": search and search[0],
        }  # fmt: skip
        bundle = Bundle(Stored(out, FORMAT.manifest(about, draft.files)))
        _compare(bundle, graphs, rows := graphs.examples.rows(REFERENCE_ROWS))
        draft.publish(FORMAT.manifest(about | {"reference": bundle.reference(rows)}, draft.files))
    size, kind = sum(own["bytes"] for own in draft.files.values()), "changed or evicted" if base else precision
    log.info("Exported %s: %s, %s; %.1f MB.", printable(str(out)), count(sum(stored), "table row"), kind, size / 1e6)
    return Bundle.open(out)


def unfit_base(scorer: NetworkScorer, out: Path, precision: Precision, base: Bundle) -> str | None:
    theirs = base.manifest
    if any(own.path.resolve() == out.resolve() for own in base.chain):
        return f"it needs {printable(str(out))}, which the delta would replace"
    if len(base.chain) > MOST_DELTAS:
        return f"it lies on {MOST_DELTAS} others, which is the limit"
    ours = {"precision": precision, "tables": _layouts(scorer)}
    changed = differences({"precision": theirs["precision"], "tables": _layouts(base)}, ours)
    return "; ".join(changed) or None


def _layouts(scorer: NetworkScorer | Bundle) -> list[str]:
    return [", ".join(f"{name} of width {spec.dim}" for name, spec in own.group.specs.items()) for own in scorer.tables]


def _specs(scorer: NetworkScorer) -> list[tuple[str, dict[str, Any]]]:
    return [(name, asdict(spec)) for name, spec in scorer.network.model.tables.items()]


def _compare(bundle: Bundle, graphs: Graphs, rows: list[dict[str, Any]]) -> None:
    """On the reference rows through each side's own transform, and on batches of several shapes."""
    scorer = graphs.scorer
    pairs = [(bundle.reader.read(rows)[0], scorer.reader.read(rows)[0])]
    pairs += [(graphs.examples.batch(*shape),) * 2 for shape in SHAPES]
    try:
        with scorer.scoring() as score:
            gaps = [gap(bundle.score(ours), score(theirs)) for ours, theirs in pairs]
        if bundle.search:
            with scorer.choosing(REFERENCE_TOP) as choose:
                gaps += [gap(bundle.top(ours, REFERENCE_TOP)[1], choose(theirs)[1]) for ours, theirs in pairs]
    except ValueError as error:
        raise not_exportable(scorer, printable(str(error)[:300])) from None
    if not agree(max(gaps)):
        raise CheckpointError(
            f"{bundle}: the bundle's scores differ from the trainer's by {max(gaps):.2g}, so it was not kept.\n"
            "This is a fault of slotrec's or of ONNX Runtime's. The checkpoint can still predict."
        )
