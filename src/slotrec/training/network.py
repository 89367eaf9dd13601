"""A model with its tables and optimisers: all the weights of a task, and their way into and out of a checkpoint."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from slotrec.checkpoint import Checkpoint, ledger_parts, restore_ledgers, restore_tables, table_parts
from slotrec.checkpoint.format import Arrays
from slotrec.config import Job, Optimizer, Runner
from slotrec.core import CheckpointError
from slotrec.core.wording import quote
from slotrec.tables import Ledger, Limits, Rule, group_tables
from slotrec.tables.limits import Opener, open_tables
from slotrec.training.blueprint import Blueprint, differences
from slotrec.training.dense import DenseOptimizer

# What `fleet_mode: pslib` means where a job does not say.
_PSLIB_RULE, _PSLIB_LIMITS = Rule(kind="rowwiseadagrad", learning_rate=0.05), Limits(
    admit_count=2, decay=0.98, min_score=0.1, max_unseen=30
)  # fmt: skip


def settings_of(job: Job, runner: Runner) -> tuple[tuple[Rule, Rule] | None, Limits | None]:
    """The optimisers of the dense layers and of the tables, and what bounds the tables."""

    def rule(chosen: Optimizer) -> Rule:
        settings = chosen.model_dump(
            include={"kind", "beta1", "beta2", "epsilon", "beta", "l1", "l2", "decay_steps", "decay_rate"}
        )
        return Rule(learning_rate=chosen.rate, **settings)

    if not runner.trains:
        return None, None
    given, pslib = job.config.hyper_parameters, runner.fleet_mode == "pslib"
    dense, limits = rule(given.optimizer), _PSLIB_LIMITS if pslib else None
    if bounds := given.table_limits:
        limits = Limits(**bounds.model_dump(include=set(type(bounds).model_fields)))
    return (dense, rule(given.sparse_optimizer) if given.sparse_optimizer else _PSLIB_RULE if pslib else dense), limits


class Network:
    """`rules` is None for a network that is only scored, which then keeps no optimiser state."""

    def __init__(
        self,
        blueprint: Blueprint,
        rules: tuple[Rule, Rule] | None,
        seed: int,
        device: str,
        limits: Limits | None = None,
        opener: Opener = open_tables,
    ) -> None:
        self.blueprint, self.device = blueprint, torch.device(device)
        self.dense_rule, self.table_rule = rules or (Rule(kind="sgd"), Rule(kind="sgd"))
        self.model = blueprint.build(seed).to(self.device)
        self.dense = DenseOptimizer(self.model, self.dense_rule.states, self.device)
        self.tables, self.ledgers = opener(
            group_tables(self.model.tables, blueprint.schema), self.table_rule, seed, limits
        )
        self.updates = 0
        self.before_saving: Callable[[], None] | None = None  # while the tables' latest values are elsewhere
        self.frozen: dict[str, NDArray[np.bool_]] = {}

    def freeze(self, parts: Mapping[str, NDArray[np.bool_] | None], rows: Mapping[str, int] | None = None) -> None:
        """Tables, and entries of `state_dict`: all their values, or those of a mask. `rows` default to all."""
        for table in self.tables:
            table.freeze(
                parts, max(rows.get(name, 0) for name in table.group.specs) if rows is not None else len(table)
            )
        shapes = {name: value.shape for name, value in self.model.state_dict().items() if name in parts}
        self.frozen = {n: np.ones(shape, bool) if (mask := parts[n]) is None else mask for n, shape in shapes.items()}
        self.dense.freeze(self.frozen)

    def set_mode(self, training: bool) -> None:
        """A module whose buffers are frozen, as batch norm's statistics are, stays in evaluation."""
        self.model.train(training)
        for name, _ in self.model.named_buffers():
            if name in self.frozen:
                self.model.get_submodule(name.rpartition(".")[0]).training = False

    def describe(self) -> dict[str, Any]:
        tables = {
            name: {"dim": spec.dim, "share_ids": spec.share_ids, "rows": len(table)}
            | ({"frozen_rows": table.frozen_rows} if name in table.frozen else {})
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
        if self.before_saving:
            self.before_saving()
        yield "dense", {name: value.cpu().numpy() for name, value in self.model.state_dict().items()}
        yield "optimizer", {name: value.cpu().numpy() for name, value in self.dense.states()}
        yield from table_parts(self.tables)
        yield from ledger_parts(self.bounded)
        if (transform := self.blueprint.transform) and transform.known:
            yield "features", transform.arrays()
        if self.blueprint.vocabulary:
            yield "vocabulary", self.blueprint.vocabulary.arrays()
        if self.frozen:
            yield "frozen", self.frozen

    @property
    def bounded(self) -> list[Ledger]:
        return [ledger for ledger in self.ledgers if ledger is not None]

    def load_frozen(self, checkpoint: Checkpoint) -> None:
        rows = {
            name: about["frozen_rows"]
            for name, about in checkpoint.manifest["tables"].items()
            if "frozen_rows" in about
        }
        self.freeze(
            {**dict.fromkeys(rows), **(checkpoint.read("frozen") if "frozen" in checkpoint.parts else {})}, rows
        )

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
        restore_ledgers(checkpoint, self.bounded)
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
                " To load only what matches, name it in init_pretraining_model_path."
            )
