"""A model with its tables and optimisers: all the weights of a task, and their way into and out of a checkpoint."""

from collections.abc import Iterator
from typing import Any

import torch

from slotrec.checkpoint import Checkpoint, restore_tables, table_parts
from slotrec.checkpoint.format import Arrays
from slotrec.config import Job, Optimizer
from slotrec.core import CheckpointError
from slotrec.core.wording import quote
from slotrec.tables import Rule, Table, group_tables
from slotrec.training.blueprint import Blueprint, differences
from slotrec.training.dense import DenseOptimizer


def rules_of(job: Job) -> tuple[Rule, Rule]:
    """The optimisers of the dense layers and of the tables."""

    def rule(chosen: Optimizer) -> Rule:
        settings = chosen.model_dump(include={"kind", "beta1", "beta2", "epsilon", "beta", "l1", "l2"})
        return Rule(learning_rate=chosen.rate, **settings)

    given = job.config.hyper_parameters
    return rule(given.optimizer), rule(given.sparse_optimizer or given.optimizer)


class Network:
    """`rules` is None for a network that is only scored, which then keeps no optimiser state."""

    def __init__(self, blueprint: Blueprint, rules: tuple[Rule, Rule] | None, seed: int, device: str) -> None:
        self.blueprint, self.device = blueprint, torch.device(device)
        self.dense_rule, self.table_rule = rules or (Rule(kind="sgd"), Rule(kind="sgd"))
        self.model = blueprint.build(seed).to(self.device)
        self.dense = DenseOptimizer(self.model, self.dense_rule.states, self.device)
        groups = group_tables(self.model.tables, blueprint.schema)
        self.tables = [Table(group, self.table_rule.states, seed) for group in groups]
        self.updates = 0

    def describe(self) -> dict[str, Any]:
        tables = {
            name: {"dim": spec.dim, "share_ids": spec.share_ids, "rows": len(table)}
            for table in self.tables
            for name, spec in table.group.specs.items()
        }
        optimizers = {"dense": self.dense_rule.kind, "tables": self.table_rule.kind, "updates": self.updates}
        return {
            "network": self.blueprint.to_json(),
            "model_code": self.blueprint.choice.code,
            "tables": tables,
            "optimizers": optimizers,
        }

    def parts(self) -> Iterator[tuple[str, Arrays]]:
        yield "dense", {name: value.cpu().numpy() for name, value in self.model.state_dict().items()}
        yield "optimizer", {name: value.cpu().numpy() for name, value in self.dense.states()}
        yield from table_parts(self.tables)

    def load(self, checkpoint: Checkpoint) -> bool:
        """Take the checkpoint's weights. Returns whether its optimisers are ours, and so their states came too."""
        dense = {name: torch.from_numpy(array.copy()) for name, array in checkpoint.read("dense").items()}
        self._check_fit(checkpoint, {name: list(value.shape) for name, value in dense.items()})
        self.blueprint.report_changed_code(checkpoint)
        self.model.load_state_dict(dense)
        stored = checkpoint.manifest["optimizers"]
        alike = (stored["dense"], stored["tables"]) == (self.dense_rule.kind, self.table_rule.kind)
        if alike:
            states = checkpoint.read("optimizer")
            for name, view in self.dense.states():
                if name in states:
                    view.copy_(torch.from_numpy(states[name].copy()))
            self.updates = stored["updates"]
        restore_tables(checkpoint, self.tables, with_states=alike)
        return alike

    def _check_fit(self, checkpoint: Checkpoint, shapes: dict[str, list[int]]) -> None:
        def outline(about: dict[str, Any], dense: dict[str, list[int]]) -> dict[str, Any]:
            network, tables = about["network"], about["tables"]
            return {
                "model": network["model"],
                "slots": {kind: network["schema"][kind] for kind in ("sparse", "dense")},
                "tables": sorted(tables),
                "table": {name: {key: table[key] for key in ("dim", "share_ids")} for name, table in tables.items()},
                "layers": sorted(dense),
                "shape": dense,
            }

        own = {name: list(value.shape) for name, value in self.model.state_dict().items()}
        if changed := differences(outline(checkpoint.manifest, shapes), outline(self.describe(), own)):
            raise CheckpointError(
                f"{checkpoint}: the weights do not fit model {quote(self.blueprint.choice.name)}: "
                f"{'; '.join(changed[:3])}.\nUse the slots and hyper_parameters that the checkpoint was trained with."
            )
