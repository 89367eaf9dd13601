"""The step on a CPU."""

import math
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from slotrec.core import Batch, ConfigError, EmbeddingBags
from slotrec.embeddings import LookupPlan, TableGroup
from slotrec.embeddings.pooling import clear_used_gradients, pool, pool_backward
from slotrec.kernels.jit import U8, F32x2, thread_buffer
from slotrec.kernels.threads import even_slice
from slotrec.models import BatchNorm, Inputs
from slotrec.models.cpu.fused import FusedBatch, FusedModel, log_loss
from slotrec.models.inputs import TableInputs
from slotrec.training.step.base import BaseStepper, LossAndOutputs, TablesByName
from slotrec.training.step.parameter_store import PreparedBatch, StepGradients
from slotrec.training.step.threads import AllSum

_MIN_ROWS_PER_THREAD, _MIN_FUSED_MLP_ROWS_PER_THREAD = 128, 64
_MIN_THREADS_TO_FLAG = 4
# The time of an id, and of one more thread in a fused step, in units of the time that a weight takes for one row.
_ID_COST, _THREAD_COST = 700, 6_000_000
_WHOLE_BATCH_LAYERS = (nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd)

# The autograd leaves made from embedding rows, each with the function that carries its gradient back to the rows.
_Leaves = list[tuple[Tensor, Callable[[F32x2], object]]]


def _needs_whole_batch(layer: nn.Module) -> bool:
    if isinstance(layer, BatchNorm):
        return not layer.track_running_stats
    return isinstance(layer, _WHOLE_BATCH_LAYERS)


def _candidate_bags(prepared: PreparedBatch, lookup: LookupPlan, bags: EmbeddingBags) -> EmbeddingBags:
    """Return the bags of all the batch's candidates, which share their vectors and gradient with the rows' `bags`."""
    assert lookup.candidates and prepared.batch.candidates
    return lookup.candidates.bags(slice(0, len(prepared.batch.candidates)), bags.vectors, bags.gradient)


class CpuStepper(BaseStepper):
    """Takes steps on a CPU, through autograd or a built-in model's fused kernel.

    A `row_wise` model's batch is cut into a fixed part for each step thread, and the threads' gradients are summed in
    order, so timing cannot change the result. Any other model runs on the whole batch, with torch's intra-op threads,
    and the step threads share only its lookups and updates.
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._to_tensor = torch.from_numpy
        model, threads = self._model, self.compute.threads
        self._row_wise = model.row_wise and not any(map(_needs_whole_batch, model.modules()))
        self._normalises = self.training and any(isinstance(layer, BatchNorm) for layer in model.modules())
        self._layer_kernels = self.compute.kernels and (self._row_wise or threads == 1)
        self._fused = isinstance(model, FusedModel) and model.fusable(self._layer_kernels)
        shallow = self._fused and cast(FusedModel, model).is_shallow()  # then half of the cores are left for parsing
        self._max_threads = max(threads // (2 if shallow else 1), 1) if self._row_wise else 1
        self._min_rows = _MIN_FUSED_MLP_ROWS_PER_THREAD if self._fused and not shallow else _MIN_ROWS_PER_THREAD
        self._caches = threading.local()
        if self._fused and not (self.training or self.samples or self.store.is_remote):
            self.concurrent_steps = self._max_threads
        if self._fused:
            self._state.dense.reserve(1)  # a fused step is given gradient buffers even when it only scores

    def step(self, prepared: PreparedBatch, rate_scale: float = 1.0, single_thread: bool = False) -> LossAndOutputs:
        size, loss_scale = len(prepared.batch), self._loss_scale(prepared)
        fused = self._fused and cast(FusedModel, self._model).fuses(prepared.batch)
        threads, table_threads = (1, 1) if single_thread else self._thread_counts(prepared, fused)
        with self.store.timed():
            parallel_for = partial(self._pool.parallel_for, table_threads) if table_threads > 1 else None
            pulls = self.store.pull(prepared, parallel_for)
        shapes = (pulled.vectors.shape if self.training else (0, 0) for pulled in pulls)
        gradients = [thread_buffer(f"gradient {number}", threads, *shape) for number, shape in enumerate(shapes)]
        if self.training:
            self._state.dense.reserve(threads)
        self._all_sum = all_sum = AllSum(threads) if self._normalises and threads > 1 else None
        used = self._usage_flags(prepared, threads)
        run_model = self._run_fused if fused else self._run_autograd

        def run_part(thread: int) -> LossAndOutputs:
            rows, bags = even_slice(size, thread, threads), []
            for number, lookup in enumerate(prepared.lookups):
                bags.append(lookup.bags(rows, pulls[number].vectors, gradients[number][thread]))
                if number in used:
                    clear_used_gradients(bags[-1], used[number].reshape(threads, -1)[thread])
                else:
                    bags[-1].gradient.fill(0)
            try:
                loss, outputs = run_model(prepared, bags, rows, thread, loss_scale)
            finally:
                if all_sum:
                    all_sum.leave(thread)
            return loss * (rows.stop - rows.start) / size, outputs

        losses, outputs = zip(*self._pool.run(run_part, threads), strict=True)
        if all_sum and not all_sum.in_step:
            raise ConfigError("the model calls BatchNorm for some rows and not for others. Set its row_wise to False.")
        self._check_finite(loss := sum(losses), prepared)
        if self.training:
            update = StepGradients(prepared, pulls, gradients, threads, loss_scale, rate_scale, table_threads, used)
            self.store.push(update, self._pool)
        return loss, {name: np.concatenate([np.atleast_1d(part[name]) for part in outputs]) for name in outputs[0]}

    def _thread_counts(self, prepared: PreparedBatch, fused: bool) -> tuple[int, int]:
        """Return how many threads run the model on this batch, and how many look up and update its table rows."""
        most = max(len(prepared.batch) // self._min_rows, 1)
        threads = min(self._max_threads, most)
        if fused:
            threads = max(min(threads, self._useful_threads(prepared)), 1)
        return threads, threads if self._row_wise else min(self.compute.threads, most)

    def _useful_threads(self, prepared: PreparedBatch) -> int:
        """Return the n for which a fused step is shortest, if it takes work / n + n * _THREAD_COST.

        Each thread adds time for all, since its Python code holds the GIL.
        """
        batch, tables = prepared.batch, self._state.tables
        weights = self._state.dense.values.shape[1] + len(batch.candidates or ()) * sum(t.group.width for t in tables)
        work = len(batch) * weights + _ID_COST * sum(lookup.inverse.size for lookup in prepared.lookups)
        return round(math.sqrt(work / _THREAD_COST))

    def _usage_flags(self, prepared: PreparedBatch, threads: int) -> dict[int, U8]:
        """Return blank flags for each table of which a thread uses too few keys to clear and sum all its gradients."""
        if threads < _MIN_THREADS_TO_FLAG or not self.training or self.store.is_remote:
            return {}
        return {
            number: np.zeros(threads * lookup.ids.size, np.uint8)
            for number, (table, lookup) in enumerate(zip(self._state.tables, prepared.lookups, strict=True))
            if table.group.width > 1 and lookup.ids.size and not (lookup.candidates or table.group.spec.whole)
        }

    def inputs(self, batch: Batch) -> Inputs:
        """Return the `Inputs` that the model would get when scoring this batch."""
        prepared = self.prepare(batch, (0, 0, 0))
        rows, pulls = slice(0, len(batch)), zip(prepared.lookups, self.store.pull(prepared), strict=True)
        bags = [lookup.bags(rows, pulled.vectors, pulled.vectors) for lookup, pulled in pulls]
        return self._pool_inputs(prepared, bags, rows, [])

    def _run_fused(
        self, prepared: PreparedBatch, bags: list[EmbeddingBags], rows: slice, thread: int, loss_scale: float
    ) -> LossAndOutputs:
        assert isinstance(self._model, FusedModel)
        for_rows, for_candidates = dict[str, EmbeddingBags](), dict[str, EmbeddingBags]()
        for table, lookup, table_bags in zip(self._state.tables, prepared.lookups, bags, strict=True):
            for_rows |= dict.fromkeys(table.group.specs, table_bags)
            if lookup.candidates:
                for_candidates |= dict.fromkeys(table.group.specs, _candidate_bags(prepared, lookup, table_bags))
        bf16 = self.training and self.compute.precision == "bf16"
        parameters, gradients = self._state.dense.numpy_views(thread if self.training else 0)
        work = FusedBatch(
            for_rows, for_candidates, prepared.batch, rows, loss_scale, bf16, parameters, gradients,
            vars(self._caches), self.training,
        )  # fmt: skip
        loss, outputs = self._model.fused_step(work)
        if (calibration := self._state.calibration) and not self.training:
            outputs = {"logit": calibration.apply(torch.from_numpy(outputs["logit"]), torch.from_numpy).numpy()}
            loss = log_loss(work, outputs["logit"])[0]
        return loss if self._with_loss else 0.0, outputs

    def _run_autograd(
        self, prepared: PreparedBatch, bags: list[EmbeddingBags], rows: slice, thread: int, loss_scale: float
    ) -> LossAndOutputs:
        leaves: _Leaves = []
        with self.store.timed(thread):
            inputs = self._pool_inputs(prepared, bags, rows, leaves)
        loss, outputs = self._forward_and_loss(inputs, prepared.key, thread)
        if self.training:
            gradients = self._backward(loss, loss_scale * len(inputs), [tensor for tensor, _ in leaves], thread)
            with self.store.timed(thread):
                for (_, add_to_rows), gradient in zip(leaves, gradients, strict=True):
                    if gradient is not None:
                        add_to_rows(gradient.numpy())
        return loss.item(), {name: value.detach().numpy() for name, value in outputs.items()}

    def _pool_inputs(self, prepared: PreparedBatch, bags: list[EmbeddingBags], rows: slice, leaves: _Leaves) -> Inputs:
        """Pool the bags into the model's `Inputs`, and append each new tensor to `leaves`."""

        def pool_group(group: TableGroup, lookup: LookupPlan, bags: EmbeddingBags, size: int) -> TablesByName:
            tables = {}
            for name, columns in group.columns.items():
                pooled = pool(bags, columns).reshape(size, lookup.bags_per_row, group.specs[name].dim)
                fields, whole = torch.from_numpy(pooled).requires_grad_(self.training), None
                leaves.append((fields, partial(pool_backward, bags, columns)))
                if group.spec.whole:
                    whole = torch.from_numpy(bags.vectors[:, columns].copy()).requires_grad_(self.training)
                    leaves.append((whole, bags.gradient[:, columns].__iadd__))  # not pooled, so added as it is
                tables[name] = TableInputs(fields, lookup.pooled, lookup.spans, lookup.lengths, whole)
            return tables

        for_rows, for_candidates = TablesByName(), TablesByName()
        candidates = len(prepared.batch.candidates or ())
        for table, lookup, table_bags in zip(self._state.tables, prepared.lookups, bags, strict=True):
            for_rows |= pool_group(table.group, lookup, table_bags, rows.stop - rows.start)
            if lookup.candidates:
                candidate_bags = _candidate_bags(prepared, lookup, table_bags)
                for_candidates |= pool_group(table.group, lookup.candidates, candidate_bags, candidates)
        return self._make_inputs(prepared.batch, rows, for_rows, for_candidates)
