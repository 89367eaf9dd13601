"""The step on a GPU."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from slotrec.core import Batch
from slotrec.embeddings import LookupPlan, TableGroup
from slotrec.kernels.jit import I32, I64
from slotrec.models.inputs import TableInputs
from slotrec.training.step.base import BaseStepper, LossAndOutputs, TablesByName
from slotrec.training.step.gpu.embeddings import HostEmbeddings, ResidentEmbeddings
from slotrec.training.step.gpu.transfer import DeviceTransfer
from slotrec.training.step.parameter_store import PreparedBatch, StepItems, T


class _DeviceBags:
    """A `LookupPlan` whose arrays are being uploaded to the device."""

    def __init__(self, lookup: LookupPlan, rows: int, transfer: DeviceTransfer) -> None:
        self._lookup, self._rows = lookup, rows
        arrays = lookup.inverse, lookup.offsets.astype(np.int32), lookup.weights
        self._uploads = [transfer.start_upload(array) for array in arrays]

    def pool(self, group: TableGroup, vectors: Tensor) -> TablesByName:
        lookup = self._lookup
        inverse, offsets, weights = (upload() for upload in self._uploads)
        if lookup.inverse.size:
            pooled = nn.functional.embedding_bag(
                inverse, vectors, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True
            )
        else:
            pooled = vectors[:0].sum(0).repeat(len(offsets) - 1, 1)
        fields, tables = pooled.reshape(self._rows, lookup.bags_per_row, group.width), {}
        for name, columns in group.columns.items():
            bags, whole = fields[:, :, columns].contiguous(), vectors[:, columns] if group.spec.whole else None
            tables[name] = TableInputs(bags, lookup.pooled, lookup.spans, lookup.lengths, whole)
        return tables


@dataclass(frozen=True, slots=True)
class _StagedBatch(PreparedBatch):
    """A prepared batch with, for each embedding table, the bags of its rows and of its candidates on the device."""

    bags: list[tuple[_DeviceBags, _DeviceBags | None]]


@contextmanager
def cudnn_without_tf32() -> Iterator[None]:
    """Have cuDNN compute float32 in full. torch's older `allow_tf32` raises if the user has set `fp32_precision`."""
    cudnn: Any = torch.backends.cudnn
    with ExitStack() as stack:
        for operator in (cudnn.conv, cudnn.rnn):
            stack.callback(setattr, operator, "fp32_precision", operator.fp32_precision)
            operator.fp32_precision = "ieee"
        yield


class GpuStepper(BaseStepper):
    """Takes steps on a GPU. While pooling and the model run there, the host fetches the next batch's rows."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._transfer = DeviceTransfer(self._state.device)
        self._embeddings = (ResidentEmbeddings if self.compute.resident else HostEmbeddings)(self.store, self._transfer)
        self._to_tensor = self._transfer.upload
        self._next_batch: PreparedBatch | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._state.device.type == "cuda":
                stack.enter_context(torch.cuda.device(self._state.device))
                stack.enter_context(cudnn_without_tf32())
                # An RNN's weights lie in the optimiser's buffer, so cuDNN copies them for each call, and warns.
                warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")
            with super().running(), self._embeddings.running():
                yield

    def look_ahead(self, items: StepItems[T]) -> StepItems[T]:
        """Note the batch that follows each step, for prefetching. A remote store prefetches by itself."""
        if self.store.is_remote:
            yield from self.store.look_ahead(items)
            return
        for item, following in pairwise(chain[Any](items, [(None, None)])):
            self._next_batch = following[0]
            yield item

    def prepare(self, batch: Batch, key: tuple[int, int, int]) -> PreparedBatch:
        prepared, bags = super().prepare(batch, key), []
        rows, candidates = len(prepared.batch), len(prepared.batch.candidates or ())
        for lookup in prepared.lookups:
            candidate_bags = _DeviceBags(lookup.candidates, candidates, self._transfer) if lookup.candidates else None
            bags.append((_DeviceBags(lookup, rows, self._transfer), candidate_bags))
        return _StagedBatch(prepared.batch, prepared.lookups, key, prepared.counts, bags)

    def step(self, prepared: PreparedBatch, rate_scale: float = 1.0, single_thread: bool = False) -> LossAndOutputs:
        assert isinstance(prepared, _StagedBatch)
        loss_scale = self._loss_scale(prepared)
        with self.store.timed():
            vectors = [rows.requires_grad_(self.training) for rows in self._embeddings.pull(prepared)]
        for_rows, for_candidates = TablesByName(), TablesByName()
        with torch.set_grad_enabled(self.training):
            for table, (bags, candidate_bags), rows in zip(self._state.tables, prepared.bags, vectors, strict=True):
                for_rows |= bags.pool(table.group, rows)
                for_candidates |= candidate_bags.pool(table.group, rows) if candidate_bags else {}
            inputs = self._make_inputs(prepared.batch, slice(0, len(prepared.batch)), for_rows, for_candidates)
        loss, outputs = self._forward_and_loss(inputs, prepared.key, 0)
        if self.training:
            self._state.dense.reserve(1)
            pairs = zip(vectors, self._backward(loss, loss_scale * len(inputs), vectors, 0), strict=True)
            gradients = [torch.zeros_like(rows) if gradient is None else gradient for rows, gradient in pairs]
            push = self._embeddings.start_push(prepared, gradients)
        self._state.dense.reattach_parameters()
        download = self._transfer.start_download([loss, *outputs.values()])
        if self._next_batch is not None:
            with self.store.timed():
                self._embeddings.prefetch(self._next_batch)
        mean, *arrays = download()
        self._check_finite(mean.item(), prepared)
        if self.training:
            push(loss_scale, rate_scale, self._pool)
        return mean.item(), {name: np.array(array, ndmin=1) for name, array in zip(outputs, arrays, strict=True)}

    def _vectors(self, table: int, ids: I64, spaces: I32) -> Tensor:
        if isinstance(self._embeddings, ResidentEmbeddings):
            return self._embeddings.look_up(table, ids, spaces)
        return super()._vectors(table, ids, spaces)
