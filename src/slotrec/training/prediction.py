"""A checkpoint as a scorer."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from slotrec.checkpoint import Checkpoint
from slotrec.config import Phase, Runner
from slotrec.core import Batch, Choices, ConfigError
from slotrec.core.wording import listing, quote
from slotrec.metrics.base import Arrays, Metric
from slotrec.metrics.click import ClickMetrics, TaskMetrics
from slotrec.models.chooser import Chooser
from slotrec.serving.scoring import Scorer, Top, Values, completed, finite
from slotrec.serving.signature import Origin, Signature
from slotrec.training.blueprint import Blueprint, ModelChoice
from slotrec.training.compute import Compute
from slotrec.training.datasets import id_rules
from slotrec.training.network import Network
from slotrec.training.step import Stepper

Step = Callable[[Batch], tuple[Batch, Arrays]]


def judge(step: Step, batch: Batch, metrics: Iterable[Metric]) -> Arrays:
    batch, outputs = step(batch)
    for metric in metrics:
        metric.update(outputs, batch)
    return outputs


class NetworkScorer(Scorer):
    """`tasks` has the metrics of each prediction, if the model has any. Without a checkpoint, its weights are fresh."""

    def __init__(self, blueprint: Blueprint, checkpoint: Checkpoint | None = None) -> None:
        self._checkpoint, self.blueprint = checkpoint, blueprint
        self._seed = checkpoint.manifest["config"].get("seed", 0) if checkpoint else 0
        self.network = Network(blueprint, None, self._seed, "cpu")
        if checkpoint:
            self.network.load(checkpoint)
        runner, model = Runner.model_validate({"name": "", "class": "infer", "phases": ""}), self.network.model
        self.compute = Compute.choose(runner, Phase(name="", model="", dataset_name=""))
        self.tables, self.threads = self.network.tables, self.compute.threads
        self.tasks = [metric for metric in model.metrics() if isinstance(metric, TaskMetrics)]
        read = {*model.optional, *(slot for table in self.tables for slot in table.group.slots)}
        unread = [
            slot for slot in blueprint.schema.sparse if slot not in read and blueprint.log and not blueprint.choice.code
        ]
        self.signature = Signature(
            model=blueprint.choice.name, schema=blueprint.schema, names=self._names(), places=bool(model.places),
            padding=blueprint.padding, hash_ids=blueprint.hash_ids, log=blueprint.log,
            transform=blueprint.transform, rules=id_rules(model, blueprint.schema), optional=(*model.optional, *unread),
            aligned=model.aligned, longest=model.longest, origin=_origin(blueprint, checkpoint),
            item_slot=model.item_slot if isinstance(model, Chooser) else "",
            choices=Choices(model.choices.slot, model.choices.attributes) if isinstance(model, Chooser) else None,
        )  # fmt: skip

    @classmethod
    def of(cls, checkpoint: Checkpoint, choice: ModelChoice) -> "NetworkScorer":
        return cls(Blueprint.from_checkpoint(checkpoint, choice), checkpoint)

    @property
    def checkpoint(self) -> Checkpoint:
        assert self._checkpoint is not None
        return self._checkpoint

    def __str__(self) -> str:
        return str(self._checkpoint)

    def files(self) -> list[Any]:
        return list(self.checkpoint.path.iterdir())

    @property
    def item_names(self) -> Mapping[int, str]:
        return self.blueprint.vocabulary.names if self.blueprint.vocabulary else {}

    @contextmanager
    def stepping(self, judged: bool = True) -> Iterator[Step]:
        """Gives the function from a batch to that batch as the model saw it, and the model's outputs."""
        with (stepper := Stepper(self.network, self.compute, False, judged=judged)).running():
            yield lambda batch: ((step := stepper.prepare(batch, (self._seed, 0, 0))).batch, stepper.step(step)[1])

    @contextmanager
    def running(self, judged: bool = False) -> Iterator[Callable[[Batch], Arrays]]:
        with self.stepping(judged) as step:
            yield lambda batch: step(batch)[1]

    @contextmanager
    def scoring(self) -> Iterator[Callable[[Batch], Values]]:
        with self.running() as run:
            yield lambda batch: self.values(run(batch), len(batch))

    @contextmanager
    def choosing(self, top: int) -> Iterator[Callable[[Batch], Top]]:
        def choose(batch: Batch) -> Top:
            outputs = run(completed(batch, self.blueprint.schema))
            return outputs["top"], outputs["top_scores"]

        model = self.network.model
        assert isinstance(model, Chooser)
        model.top_size, usual = top, model.top_size
        try:
            with self.running(judged=True) as run:
                yield choose
        finally:
            model.top_size = usual

    def values(self, outputs: Arrays, rows: int) -> Values:
        """A model that has no metrics for a task gives its `logit`, or else its first output, as it is."""
        labels, names = self.blueprint.schema.labels, self.signature.names
        found = [task.predictions(task.scores(outputs, rows, task.column(labels))) for task in self.tasks]
        if not found and (plain := outputs.get("logit", next(iter(outputs.values())))).size != rows * len(names):
            problem = f"model {quote(self.blueprint.choice.name)} returns {listing(outputs)}, and not one number a row."
            raise ConfigError(f"{problem}\nTo get all its outputs, use an infer runner's runner_result_dump_path.")
        values = (np.column_stack(found) if found else plain.reshape(rows, -1)).astype(np.float32)
        return finite(ClickMetrics().predictions(values) * outputs["present"] if self.signature.places else values)

    def _names(self) -> tuple[str, ...]:
        if places := self.network.model.places:
            return tuple(f"prediction_{place}" for place in range(1, places + 1))
        if len(self.tasks) <= 1:
            return ("prediction",)
        labels = self.blueprint.schema.labels
        names = tuple(f"prediction_{labels[task.column(labels)]}" for task in self.tasks)
        return names if len(set(names)) == len(names) else tuple(f"prediction_{task.output}" for task in self.tasks)


def _origin(blueprint: Blueprint, checkpoint: Checkpoint | None) -> Origin:
    """By the stored keys of the dataset that it was trained on. Before its first pass has ended, by those of all."""
    manifest = checkpoint.manifest if checkpoint else {"config": {"dataset": {}}}
    trained = {each["dataset"] for each in manifest.get("history", ()) if each["training"]}
    datasets = [own for name, own in manifest["config"]["dataset"].items() if name in trained or not trained]

    def have(*keys: str) -> bool:
        return any(dataset.get(key) for dataset in datasets for key in keys)

    if blueprint.schema.sparse == ("features",) and not have("sparse_slots", "outputs"):
        return "libfm"
    records = any(str(dataset.get("format")).lower() == "recordio" for dataset in datasets)
    return "samples" if records or have("data_converter", "pipe_command") else "slot"
