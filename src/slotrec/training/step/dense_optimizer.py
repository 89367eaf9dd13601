"""The optimiser of a model's dense parameters. Its formulas are in `embeddings/optimizers.py`."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from slotrec.embeddings.optimizers import OptimizerConfig, update_dense
from slotrec.kernels.simd import LANES, round_to_lanes
from slotrec.kernels.threads import even_slice
from slotrec.metrics.base import Arrays
from slotrec.training.step.gpu.optimizers import torch_update


class DenseOptimizer:
    """Keeps all trainable parameters end to end in one buffer, so that one kernel call updates them.

    `values` is [1 + states, size]: the weights, of which the model's parameters become views, then each state.
    """

    def __init__(self, model: nn.Module, states: tuple[str, ...], device: torch.device) -> None:
        self.parameters = {name: value for name, value in model.named_parameters() if value.requires_grad}
        self._states = states
        self._starts = [0, *accumulate(round_to_lanes(value.numel()) for value in self.parameters.values())]
        self.values = torch.zeros(1 + len(states), self._starts[-1], device=device)
        self._weight_views = self._views(self.values[0])
        for name, parameter in self.parameters.items():
            parameter.data = self._weight_views[name].copy_(parameter.data)
        self._grad_views: list[dict[str, Tensor]] = []
        self.frozen_mask: Tensor | None = None

    def states(self) -> Iterator[tuple[str, Tensor]]:
        """Yield a view of each parameter's optimiser states, named "PARAMETER/STATE"."""
        for state, flat in zip(self._states, self.values[1:], strict=True):
            yield from ((f"{name}/{state}", view) for name, view in self._views(flat).items())

    def freeze(self, masks: Mapping[str, NDArray[np.bool_]]) -> None:
        """Hold the named parameters at their current values wherever their masks are true."""
        mask = torch.zeros_like(self.values[0], dtype=torch.bool)
        for name, view in self._views(mask).items():
            if name in masks:
                view.copy_(torch.tensor(masks[name]).view_as(view))
        self.frozen_mask = mask if mask.any() else None
        self._frozen_values = self.values[0, : len(mask) if mask.any() else 0].clone()

    def reserve(self, threads: int) -> None:
        """Allocate `gradients`, with a row for each step thread."""
        if threads > len(self._grad_views):
            self.gradients = self.values.new_zeros(threads, self.values.shape[1])
            self._grad_views = [self._views(flat) for flat in self.gradients]
            self._on_host = (self.values.numpy(), self.gradients.numpy()) if self.values.is_cpu else None
            self._numpy_views: dict[int, list[Arrays]] = {}

    def numpy_views(self, thread: int) -> list[Arrays]:
        """Return NumPy views, by name, of the parameters and of one step thread's gradients."""
        if thread not in self._numpy_views:
            both = self._weight_views, self._grad_views[thread]
            self._numpy_views[thread] = [{name: view.numpy() for name, view in views.items()} for views in both]
        return self._numpy_views[thread]

    def set_gradients(self, thread: int, gradients: Sequence[Tensor | None]) -> None:
        """Store one step thread's gradients, given in the order of `parameters`."""
        for view, gradient in zip(self._grad_views[thread].values(), gradients, strict=True):
            if gradient is None:
                view.zero_()
            else:
                view.copy_(gradient.to_dense())

    def reattach_parameters(self) -> None:
        """Make parameters views of the buffer again if the model has moved them, as a GPU RNN's `forward` does."""
        for name, parameter in self.parameters.items():
            if parameter.data_ptr() != self._weight_views[name].data_ptr():
                parameter.data = self._weight_views[name]

    def summed_gradient(self, threads: int) -> Tensor:
        """Return the sum of the step threads' gradients as a new flat tensor."""
        return self.gradients[:threads].sum(0) if threads > 1 else self.gradients[0].clone()

    def update(
        self,
        optimizer: OptimizerConfig,
        step: int,
        loss_scale: float,
        summed: int = 1,
        thread: int = 0,
        threads: int = 1,
    ) -> None:
        """Update one step thread's part of the parameters by the sum of the first `summed` threads' gradients."""
        part = even_slice(self.values.shape[1], thread, threads, LANES)
        if self._on_host:
            update_dense(optimizer, step, loss_scale, self._on_host[0], self._on_host[1][:summed], part)
        else:
            torch_update(optimizer, step, loss_scale, list(self.values), self.gradients[0])
        if self.frozen_mask is not None:
            weights = self.values[0, part]
            torch.where(self.frozen_mask[part], self._frozen_values[part], weights, out=weights)

    def _views(self, flat: Tensor) -> dict[str, Tensor]:
        """Cut one row of a buffer into a view for each parameter, in the parameter's shape."""
        pairs = zip(self.parameters.items(), self._starts, strict=False)
        return {name: flat[start : start + value.numel()].view_as(value) for (name, value), start in pairs}
