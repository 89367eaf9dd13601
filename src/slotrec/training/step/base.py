"""The parts of a step that all devices share: preparing a batch, running the model, and checking its loss."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from slotrec.core import Batch, ConfigError, Ragged, TrainingError
from slotrec.core.messages import quote
from slotrec.embeddings import plan_lookup
from slotrec.embeddings.lookup import check_vocabulary
from slotrec.kernels.jit import I32, I64
from slotrec.kernels.threads import ThreadPool
from slotrec.metrics.base import Arrays
from slotrec.models import Inputs, Model
from slotrec.models.base import Outputs
from slotrec.models.forward_context import ForwardContext
from slotrec.models.inputs import TableInputs
from slotrec.training.state import TrainState
from slotrec.training.step.compute import ComputeConfig
from slotrec.training.step.parameter_store import ParameterStore, PreparedBatch, StepItems, T
from slotrec.training.step.threads import AllSum, step_threads

TablesByName = dict[str, TableInputs]
LossAndOutputs = tuple[float, Arrays]

_SAMPLING_STREAM, _LAYERS_STREAM = 2, 3  # numbers of the random streams; reading data uses 0 and 1


class BaseStepper(ABC):
    """Takes training or scoring steps: `prepare` each batch on any thread, then `step` it within `running()`.

    Rows come from `store`, by default the state's own tables. Without `with_loss`, a step needs no labels.
    """

    _row_wise = False  # step threads may each take a part of a batch
    _layer_kernels = False  # layers run on slotrec's own CPU kernels
    _all_sum: AllSum | None = None  # while step threads share a batch that is normalised as a whole
    concurrent_steps = 1  # this many threads may each take a `single_thread` step at the same time
    _pool: ThreadPool
    _to_tensor: Callable[[NDArray[Any]], Tensor]  # puts an array on the model's device

    def __init__(
        self, state: TrainState, compute: ComputeConfig, training: bool, summed_loss: bool = False,
        store: ParameterStore | None = None, with_loss: bool = True,
    ) -> None:  # fmt: skip
        self.store = store or ParameterStore(state, training)
        self._state, self._model, self.compute = state, state.model, compute
        self.training, self._summed_loss, self._with_loss = training, summed_loss, with_loss
        self.samples = type(self._model).sample is not Model.sample and (
            with_loss or not self._model.samples_only_for_loss
        )
        self._optional = [slot for table in state.tables for slot in table.group.slots if slot in state.model.optional]

    @contextmanager
    def running(self) -> Iterator[None]:
        """Set the model's mode and torch's threads for one pass."""
        threads, device = self.compute.threads, self._state.device
        self._state.set_mode(self.training)
        generators = nullcontext() if self._row_wise else torch.random.fork_rng([device] * (device.type == "cuda"))
        with generators, step_threads(1 if self._row_wise else threads) as self._pool:
            yield

    def look_ahead(self, items: StepItems[T]) -> StepItems[T]:
        return self.store.look_ahead(items)

    def prepare(self, batch: Batch, key: tuple[int, int, int]) -> PreparedBatch:
        """Sample negatives and plan the lookups. This reads no weights, so it can run ahead of the step."""
        if self.samples:
            batch = self._model.sample(
                batch, np.random.default_rng([*key[:2], _SAMPLING_STREAM, key[2]]), self.training
            )
        for slot in self._optional:
            if slot not in batch.schema.sparse:
                batch = batch.with_slot(slot, Ragged.from_array(np.empty((len(batch), 0))))
        lookups, counts = [plan_lookup(table.group, batch) for table in self._state.tables], []
        if self.training and self._state.active_trackers:
            has_clicks = self._model.labels == "binary" and not batch.schema.real
            clicks = batch.labels[:, 0] if has_clicks else np.zeros(len(batch), np.float32)
            counts = [lookup.counts(clicks) for lookup in lookups]
        return PreparedBatch(batch, lookups, key, counts)

    @abstractmethod
    def step(self, prepared: PreparedBatch, rate_scale: float = 1.0, single_thread: bool = False) -> LossAndOutputs:
        """Take one step, and return the batch's mean loss and outputs. In training, both are from before the update."""

    def _vectors(self, table: int, ids: I64, spaces: I32) -> Tensor:
        return self._to_tensor(self.store.look_up(table, ids, spaces))

    def _loss_scale(self, prepared: PreparedBatch) -> float:
        return 1.0 if self._summed_loss else 1 / len(prepared.batch)

    def _make_inputs(self, batch: Batch, rows: slice, for_rows: TablesByName, for_candidates: TablesByName) -> Inputs:
        candidates, callbacks = None, (self._to_tensor, self._look_up)
        if batch.candidates is not None:
            candidates = Inputs(batch.candidates, slice(0, len(batch.candidates)), for_candidates, *callbacks)
        return Inputs(batch, rows, for_rows, *callbacks, candidates)

    def _forward_and_loss(self, inputs: Inputs, key: tuple[int, int, int], thread: int) -> tuple[Tensor, Outputs]:
        with torch.set_grad_enabled(self.training):
            with self._forward_context(key, thread).active():
                outputs = self._forward(inputs)
            return self._loss(outputs, inputs) if self._with_loss else torch.zeros(()), outputs

    def _backward(self, loss: Tensor, weight: float, leaves: Sequence[Tensor], thread: int) -> Sequence[Tensor | None]:
        """Differentiate `weight * loss`: store the dense gradients in their optimiser, and return those of `leaves`."""
        parameters = self._state.dense.parameters.values()
        # Given the weight as grad_outputs, torch would import SymPy, which takes a second.
        found = torch.autograd.grad(loss * weight, [*parameters, *leaves], allow_unused=True)
        self._state.dense.set_gradients(thread, found[: len(parameters)])
        return found[len(parameters) :]

    def _check_finite(self, loss: float, prepared: PreparedBatch) -> None:
        if not math.isfinite(loss):
            where = f"batch {prepared.key[2] % 2**32} of epoch {prepared.key[1]}"
            advice = "Lower the learning rate, or scale the dense values and weights down to about 1."
            raise TrainingError(f"the loss is {loss} at {where}; nothing of it was saved.\n{advice}")

    def _forward(self, inputs: Inputs) -> Outputs:
        try:
            returned = self._model(inputs)
        except ValueError as error:
            if len(inputs) > 1 or "more than 1 value per channel" not in str(error):
                raise
            raise ConfigError(
                "torch's batch norm cannot train on a batch of one row.\n"
                "Use slotrec.models.BatchNorm, which can, or set drop_last: true on the dataset."
            ) from None
        outputs = {"logit": returned} if isinstance(returned, Tensor) else returned
        if not isinstance(outputs, dict) or not all(isinstance(value, Tensor) for value in outputs.values()):
            raise ConfigError(f"forward must return a tensor or a dict of tensors, not {type(returned).__name__}.")
        outputs = {name: value.float() if value.is_floating_point() else value for name, value in outputs.items()}
        if self._state.calibration and not self.training:
            outputs["logit"] = self._state.calibration.apply(outputs["logit"], self._to_tensor)
        return outputs

    def _loss(self, outputs: Outputs, inputs: Inputs) -> Tensor:
        name = quote(self._state.model_spec.definition.name)
        default_loss = type(self._model).loss is Model.loss
        if default_loss and ("logit" not in outputs or outputs["logit"].numel() != len(inputs) * self._model.tasks):
            shapes = {key: list(value.shape) for key, value in outputs.items()}
            advice = "Return one logit a row, or give it a loss()."
            raise ConfigError(f"model {name} returned {shapes} for {len(inputs)} rows.\n{advice}")
        loss = self._model.loss(outputs, inputs)
        if self.training and not loss.requires_grad:
            raise ConfigError(f"model {name} has nothing to train: its loss depends on no table and no parameter.")
        if self.training and not inputs.weight_read and inputs.weight is not None:
            raise ConfigError(f"the rows have weights, and the loss of model {name} ignores them. Use inputs.weight.")
        if self.training and not inputs.label_weights_read:
            problem = f"a label has a weight or a mask, and the loss of model {name} ignores it."
            raise ConfigError(f"{problem} Use inputs.label_weight.")
        if loss.numel() != 1:
            shape = list(loss.shape)
            raise ConfigError(f"the loss of model {name} has the shape {shape}. Return the mean over the rows.")
        return loss

    def _look_up(self, name: str, ids: Tensor, slot: str | None) -> Tensor:
        number, table = next((n, table) for n, table in enumerate(self._state.tables) if name in table.group.specs)
        if slot is None and not table.group.spec.share_ids:
            raise ConfigError(f"embedding table {quote(name)} does not share ids, so lookup() needs the slot's name.")
        flat = ids.cpu().numpy().astype(np.int64).ravel()
        check_vocabulary(table.group, flat)
        found = self._vectors(number, flat, np.full(flat.size, table.group.space(slot or ""), np.int32))
        return found[:, table.group.columns[name]].contiguous().view(*ids.shape, table.group.specs[name].dim)

    def _forward_context(self, key: tuple[int, int, int], thread: int) -> ForwardContext:
        compute, device = self.compute, self._state.device
        seed, torch_seed = np.random.SeedSequence([*key[:2], _LAYERS_STREAM, key[2], thread]).generate_state(2).tolist()
        if not self._row_wise:  # torch's own layers draw from its global generator
            on_gpu = device.type == "cuda"
            (torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator).manual_seed(torch_seed)
        all_sum = partial(self._all_sum, thread) if self._all_sum else None
        bf16 = self.training and compute.precision == "bf16"
        return ForwardContext(bf16, seed, compute.device, self._layer_kernels, thread, all_sum)
