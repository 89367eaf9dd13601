"""One step: pull rows, run the model, push gradients.

A row-wise model's batch is cut into fixed parts, one for each lane. Each lane keeps gradients
of its own, and they are summed in lane order, so the timing of threads changes nothing.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from slotrec.core import Bags, Batch, ConfigError, Ragged, TrainingError
from slotrec.core.kernels import aligned_empty
from slotrec.core.wording import quote
from slotrec.metrics.base import Arrays
from slotrec.models import MLP, Inputs, Model, Outputs
from slotrec.models.arithmetic import Arithmetic
from slotrec.models.fused import FusedModel, Work
from slotrec.models.inputs import Looked
from slotrec.tables import Lookup, plan_lookup, pool, spread
from slotrec.tables.group import TableGroup
from slotrec.tables.lookup import check_vocabulary
from slotrec.training.compute import Compute, Lanes, open_lanes, share
from slotrec.training.exchange import Exchange, Prepared, Update
from slotrec.training.network import Network

_LEAST_ROWS_A_LANE = 128
_SAMPLING, _LAYERS = 2, 3  # the random streams; the data's are 0 and 1
_WHOLE_BATCH_LAYERS = (nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd)


@dataclass(frozen=True, slots=True)
class _Leaf:
    """A tensor that was made from table rows, and the way back for its gradient."""

    tensor: Tensor
    bags: Bags
    columns: slice
    whole: bool


class Stepper:
    def __init__(
        self, network: Network, compute: Compute, training: bool, summed_loss: bool = False,
        exchange: Exchange | None = None, judged: bool = True,
    ) -> None:  # fmt: skip
        """Unless it is `judged`, a step has no loss and needs no labels."""
        self._judged = judged
        self.exchange = exchange or Exchange(network, training)
        self._network, self._model, self.compute = network, network.model, compute
        self.training, self._summed_loss = training, summed_loss
        on_cpu = network.device.type == "cpu"
        self._row_wise = on_cpu and _is_row_wise(self._model)
        self._kernels = compute.kernels and (self._row_wise or compute.threads == 1)
        self._fused = on_cpu and training and isinstance(self._model, FusedModel) and self._model.fusable(self._kernels)
        # Without an MLP a fused step is no more work than reading its rows, which gets half of the cores.
        shallow = self._fused and not any(isinstance(layer, MLP) for layer in self._model.modules())
        self._most_lanes = max(compute.threads // (2 if shallow else 1), 1) if self._row_wise else 1
        self._optional = [
            slot for table in network.tables for slot in table.group.slots if slot in self._model.optional
        ]
        self._lanes: Lanes

    @contextmanager
    def running(self) -> Iterator[None]:
        threads, device = self.compute.threads, self._network.device
        self._network.set_mode(self.training)
        generators = (
            nullcontext() if self._row_wise else torch.random.fork_rng([device] if device.index is not None else [])
        )
        with generators, open_lanes(*((threads, 1) if self._row_wise else (1, threads))) as self._lanes:
            yield

    def prepare(self, batch: Batch, key: tuple[int, int, int]) -> Prepared:
        """The part of a step that reads no weights, and so can run ahead."""
        if type(self._model).sample is not Model.sample and (self._judged or not self._model.samples_to_judge):
            batch = self._model.sample(batch, np.random.default_rng([*key[:2], _SAMPLING, key[2]]), self.training)
        for slot in self._optional:
            if slot not in batch.schema.sparse:
                batch = batch.with_slot(slot, Ragged.from_array(np.empty((len(batch), 0))))
        lookups, counts = [plan_lookup(table.group, batch) for table in self._network.tables], []
        if self.training and self._network.bounded:
            clicks = (
                batch.labels[:, 0]
                if self._model.labels == "binary" and not batch.schema.real
                else np.zeros(len(batch), np.float32)
            )
            counts = [lookup.counts(clicks) for lookup in lookups]
        return Prepared(batch, lookups, key, counts)

    def step(self, prepared: Prepared, rate_scale: float = 1.0) -> tuple[float, Arrays]:
        """The batch's mean loss and outputs; in training, from before the update."""
        network, size = self._network, len(prepared.batch)
        lanes = max(min(self._most_lanes, size // _LEAST_ROWS_A_LANE), 1)
        loss_scale = 1.0 if self._summed_loss else 1 / size
        with self.exchange.timed():
            pulls = self.exchange.pull(prepared)
        shapes = (pulled.vectors.shape if self.training else (0, 0) for pulled in pulls)
        gradients = [aligned_empty(lanes, *shape) for shape in shapes]
        if self.training:
            network.dense.reserve(lanes)

        def run_lane(lane: int) -> tuple[float, Arrays]:
            rows, bags = share(size, lane, lanes), []
            for lookup, pulled, gradient in zip(prepared.lookups, pulls, gradients, strict=True):
                gradient[lane] = 0
                bags.append(lookup.bags(rows, pulled.vectors, gradient[lane]))
            loss, outputs = (self._run_kernel if self._fused else self._run_model)(
                prepared, bags, rows, lane, loss_scale
            )
            return loss * (rows.stop - rows.start) / size, outputs

        losses, outputs = zip(*self._lanes.run(run_lane, lanes), strict=True)
        if not math.isfinite(loss := sum(losses)):
            raise TrainingError(
                f"the loss is {loss} at batch {prepared.key[2] % 2**32} of epoch {prepared.key[1]}; "
                "nothing of it was saved.\n"
                "Lower the learning rate, or scale the dense values and weights down to about 1."
            )
        if self.training:
            self.exchange.push(Update(prepared, pulls, gradients, lanes, loss_scale, rate_scale), self._lanes)
        return loss, {name: np.concatenate([np.atleast_1d(part[name]) for part in outputs]) for name in outputs[0]}

    def inputs(self, batch: Batch) -> Inputs:
        """What the model would be given, in scoring."""
        prepared, rows = self.prepare(batch, (0, 0, 0)), slice(0, len(batch))
        pulls = zip(prepared.lookups, self.exchange.pull(prepared), strict=True)
        return self._inputs(prepared, [lookup.bags(rows, own.vectors, own.vectors) for lookup, own in pulls], rows)[0]

    def _run_kernel(
        self, prepared: Prepared, bags: list[Bags], rows: slice, lane: int, loss_scale: float
    ) -> tuple[float, Arrays]:
        network = self._network
        assert isinstance(self._model, FusedModel)
        by_name = {name: found for table, found in zip(network.tables, bags, strict=True) for name in table.group.specs}
        bf16 = self.compute.precision == "bf16"
        return self._model.fused_step(
            Work(by_name, prepared.batch, rows, loss_scale, bf16, *network.dense.arrays(lane))
        )

    def _run_model(
        self, prepared: Prepared, bags: list[Bags], rows: slice, lane: int, loss_scale: float
    ) -> tuple[float, Arrays]:
        with self.exchange.timed(lane):
            inputs, leaves = self._inputs(prepared, bags, rows)
        with torch.set_grad_enabled(self.training):
            with self._arithmetic(prepared.key, lane).active():
                outputs = _named_outputs(self._forward(inputs))
            loss = self._loss(outputs, inputs) if self._judged else torch.zeros(())
        if self.training:
            parameters = self._network.dense.parameters
            weight = torch.full_like(loss, loss_scale * len(inputs))
            found = torch.autograd.grad(
                loss, [*parameters, *(leaf.tensor for leaf in leaves)], weight, allow_unused=True
            )
            self._network.dense.accept(lane, found[: len(parameters)])
            with self.exchange.timed(lane):
                for leaf, gradient in zip(leaves, found[len(parameters) :], strict=True):
                    if gradient is not None and leaf.whole:
                        leaf.bags.gradient[:, leaf.columns] += gradient.cpu().numpy()
                    elif gradient is not None:
                        spread(leaf.bags, leaf.columns, gradient.cpu().numpy())
        return loss.item(), {name: value.detach().cpu().numpy() for name, value in outputs.items()}

    def _forward(self, inputs: Inputs) -> Any:
        try:
            return self._model(inputs)
        except ValueError as error:
            if len(inputs) > 1 or "more than 1 value per channel" not in str(error):
                raise
            raise ConfigError(
                "torch's batch norm cannot train on a batch of one row.\n"
                "Use slotrec.models.BatchNorm, which can, or set drop_last: true on the dataset."
            ) from None

    def _loss(self, outputs: Outputs, inputs: Inputs) -> Tensor:
        name = quote(self._network.blueprint.choice.name)
        if type(self._model).loss is Model.loss and (
            "logit" not in outputs or outputs["logit"].numel() != len(inputs) * self._model.tasks
        ):
            shapes = {key: list(value.shape) for key, value in outputs.items()}
            raise ConfigError(
                f"model {name} returned {shapes} for {len(inputs)} rows.\nReturn one logit a row, or give it a loss()."
            )
        loss = self._model.loss(outputs, inputs)
        if self.training and not loss.requires_grad:
            raise ConfigError(f"model {name} has nothing to train: its loss depends on no table and no parameter.")
        if self.training and not inputs.weight_read and inputs.weight is not None:
            raise ConfigError(f"the rows have weights, and the loss of model {name} ignores them. Use inputs.weight.")
        if loss.numel() != 1:
            raise ConfigError(
                f"the loss of model {name} has the shape {list(loss.shape)}. Return the mean over the rows."
            )
        return loss

    def _inputs(self, prepared: Prepared, bags: list[Bags], rows: slice) -> tuple[Inputs, list[_Leaf]]:
        device, leaves, looked, offered = self._network.device, [], dict[str, Looked](), dict[str, Looked]()

        def leaf(array: NDArray[np.float32], found: Bags, columns: slice, whole: bool = False) -> Tensor:
            leaves.append(
                _Leaf(torch.from_numpy(array).to(device).requires_grad_(self.training), found, columns, whole)
            )
            return leaves[-1].tensor

        def read(group: TableGroup, lookup: Lookup, found: Bags, size: int) -> Iterator[tuple[str, Looked]]:
            for name, columns in group.columns.items():
                shape = (size, lookup.per_row, group.specs[name].dim)
                fields = leaf(pool(found, columns).reshape(shape), found, columns)
                whole = leaf(found.vectors[:, columns].copy(), found, columns, True) if group.spec.whole else None
                yield name, Looked(fields, lookup.pooled, lookup.spans, lookup.lengths, whole)

        candidates = prepared.batch.candidates
        every = slice(0, len(candidates or ()))
        for table, lookup, found in zip(self._network.tables, prepared.lookups, bags, strict=True):
            looked.update(read(table.group, lookup, found, rows.stop - rows.start))
            if more := lookup.candidates:
                offered.update(read(table.group, more, more.bags(every, found.vectors, found.gradient), every.stop))
        shared = None if candidates is None else Inputs(candidates, every, offered, device, self._look_up)
        return Inputs(prepared.batch, rows, looked, device, self._look_up, shared), leaves

    def _look_up(self, name: str, ids: Tensor, slot: str | None) -> Tensor:
        number, table = next((n, table) for n, table in enumerate(self._network.tables) if name in table.group.specs)
        if slot is None and not table.group.spec.share_ids:
            raise ConfigError(f"table {quote(name)} keeps each slot's ids apart, so lookup() needs the slot's name.")
        flat = ids.cpu().numpy().astype(np.int64).ravel()
        check_vocabulary(table.group, flat)
        found = self.exchange.look_up(number, flat, np.full(flat.size, table.group.space(slot or ""), np.int32))
        vectors = torch.from_numpy(found[:, table.group.columns[name]].copy())
        return vectors.reshape(*ids.shape, vectors.shape[1]).to(self._network.device)

    def _arithmetic(self, key: tuple[int, int, int], lane: int) -> Arithmetic:
        compute, device = self.compute, self._network.device
        own, shared = np.random.SeedSequence([*key[:2], _LAYERS, key[2], lane]).generate_state(2).tolist()
        if not self._row_wise:  # torch's own layers draw from its global generator
            (
                torch.default_generator if device.index is None else torch.cuda.default_generators[device.index]
            ).manual_seed(shared)
        bf16 = self.training and compute.precision == "bf16"
        return Arithmetic(bf16, compute.library == "onednn" and not bf16, own, compute.device, self._kernels)


def _is_row_wise(model: Model) -> bool:
    return model.row_wise and not any(isinstance(layer, _WHOLE_BATCH_LAYERS) for layer in model.modules())


def _named_outputs(returned: Any) -> Outputs:
    outputs = {"logit": returned} if isinstance(returned, Tensor) else returned
    if not isinstance(outputs, dict) or not all(isinstance(value, Tensor) for value in outputs.values()):
        raise ConfigError(f"a model's forward returns a tensor or a dict of tensors, not {type(returned).__name__}.")
    return {name: value.float() if value.is_floating_point() else value for name, value in outputs.items()}
