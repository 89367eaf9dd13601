"""A model's graphs, each checked against the trainer on batches of other shapes than it was traced on."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from slotrec.core import Batch
from slotrec.core.wording import printable
from slotrec.export.examples import Examples
from slotrec.export.tracing import not_exportable, predictions, traced
from slotrec.models import Inputs
from slotrec.models.recommender import Recommender
from slotrec.models.tree.tdm import TDM
from slotrec.serving.bundle import agree, gap
from slotrec.serving.graphs import Feeds, Graph, feeds_of, slots_of
from slotrec.serving.scoring import completed
from slotrec.tables.pooling import fields_of
from slotrec.training.prediction import NetworkScorer
from slotrec.training.step import Stepper

SHAPES = ((1, 1), (1, 0), (3, 70), (33, 9))  # rows, and the longest list
_TRACED, _NODES, _ITEMS_AT_ONCE = (5, 3, 2), 7, 1 << 14


class Graphs:
    def __init__(self, scorer: NetworkScorer) -> None:
        self.scorer, self.examples, self._tables = scorer, Examples(scorer), scorer.network.tables
        self.slots = slots_of(scorer.signature.inputs, [table.group for table in self._tables])
        self._schema = replace(scorer.signature.inputs, sparse=self.slots)
        if set(self.slots) - {*scorer.signature.inputs.sparse, *scorer.signature.optional}:
            raise not_exportable(scorer, "it reads a slot that its own sample() adds, and a bundle runs no code.")

    def dense(self) -> bytes:
        batches = [self.examples.batch(*shape) for shape in SHAPES]
        with self.scorer.scoring() as score:
            expected = list(map(score, batches))
        graph = self._traced("predictions", lambda inputs, _: predictions(self.scorer, inputs))
        try:
            run = Graph(graph, 1)
            gaps = [gap(run(self._feeds(batch, run.inputs)), own) for batch, own in zip(batches, expected, strict=True)]
        except ValueError as error:
            problem = f"its graph fails on a batch of another shape ({printable(str(error)[:300])})."
        else:
            if agree(max(gaps)):
                return graph
            problem = f"its graph's scores differ from the trainer's by {max(gaps):.2g}."
        advice = "Take sizes as x.shape[0], not as len(x) or int(...), and let no `if` or `for` depend on the data."
        raise not_exportable(self.scorer, f"{problem}\n{advice}")

    def search(self) -> tuple[dict[str, Any], bytes, dict[str, Any]] | None:
        """For a model that chooses among items: how, the graph for it, and the items' arrays."""
        if not isinstance(model := self.scorer.network.model, TDM | Recommender):
            return None
        arrays = {name: own for name, own in model.vocabulary.arrays().items() if name in ("ids", "names", "paths")}
        if isinstance(model, TDM):
            number = next(number for number, table in enumerate(self._tables) if "item" in table.group.specs)
            nodes = {"nodes": np.ones((_TRACED[0], _NODES, model.tables["item"].dim), np.float32)}
            graph = self._traced("scores", lambda inputs, feeds: model.score(inputs, feeds["nodes"]), nodes)
            return {"nodes": number, "beam": model.beam}, graph, arrays

        def queries(inputs: Inputs, _: object) -> Tensor:
            found = model.encode_query(inputs)
            return model.for_search(found if found.dim() == 3 else found[:, None])

        return (
            {"softmax": model.gives_chances},
            self._traced("queries", queries),
            arrays | {"vectors": self._items(model)},
        )

    def _items(self, model: Recommender) -> Any:
        stepper = Stepper(self.scorer.network, self.scorer.compute, False, judged=False)
        empty, found = self.examples.batch(1, 0), []
        with stepper.running(), torch.no_grad():
            for start in range(0, len(model.offered), _ITEMS_AT_ONCE):
                part = model.offered.take(np.arange(start, min(start + _ITEMS_AT_ONCE, len(model.offered))))
                candidates = stepper.inputs(replace(empty, candidates=part)).candidates
                assert candidates is not None
                found.append(model.searched(candidates, model.encode_item(candidates)).numpy())
        return np.concatenate(found)

    def _traced(
        self, output: str, function: Callable[[Inputs, Mapping[str, Tensor]], Tensor], more: Feeds | None = None
    ) -> bytes:
        feeds = self._feeds(self.examples.batch(*_TRACED), None)
        return traced(self.scorer, self.slots, feeds | (more or {}), output, function)

    def _feeds(self, batch: Batch, wanted: set[str] | None) -> Feeds:
        return feeds_of(
            completed(batch, self._schema), [partial(fields_of, own) for own in self._tables], self.slots, wanted
        )
