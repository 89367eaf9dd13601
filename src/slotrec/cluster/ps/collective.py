"""The `collective` mode: embeddings as in `sync`, on servers inside the workers, and dense gradients by all-reduce."""

import os
import sys
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from slotrec.cluster.launch.ray_runtime import LOOPBACK
from slotrec.cluster.ps.server import PassSettings
from slotrec.cluster.ps.strategies import SyncStrategy
from slotrec.cluster.rpc import Address, RpcClient, listen
from slotrec.core.errors import ProcessLostError
from slotrec.kernels.threads import ThreadPool
from slotrec.training.state import TrainState
from slotrec.training.step.parameter_store import StepGradients

_TIMEOUT = timedelta(days=1)  # in effect none: a worker may be slow, and the driver detects a lost one


class AllReduceGroup:
    """A worker's membership of a `torch.distributed` group. Every worker binds a socket; all meet at rank 0's."""

    def __init__(self, host: str, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        # torch would listen on every interface, if it opened the socket itself.
        self._socket = listen((host, 0))
        self.address: Address = (host, self._socket.getsockname()[1])
        if host in LOOPBACK:
            for library in ("GLOO", "NCCL"):
                os.environ[f"{library}_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"

    def join(self, address: Address, device: torch.device) -> None:
        """Wait for the other workers at `address`. Later calls do nothing."""
        if dist.is_initialized():
            return
        rank, size = self._rank, self._size
        descriptor = None if rank else self._socket.detach()
        self._socket.close()
        if device.type == "cuda":
            torch.cuda.set_device(device)
        try:
            store = dist.TCPStore(*address, size, not rank, _TIMEOUT, master_listen_fd=descriptor)
            backend = "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_TIMEOUT)
        except RuntimeError as error:
            raise ProcessLostError(f"the workers could not form a group ({str(error).splitlines()[0]})") from None

    def all_reduce(self, values: torch.Tensor) -> None:
        try:
            dist.all_reduce(values)
        except RuntimeError as error:
            raise ProcessLostError(f"an all-reduce failed ({str(error).splitlines()[0][:200]})") from None

    def close(self) -> None:
        self._socket.close()
        if dist.is_initialized():
            dist.destroy_process_group()


class CollectiveStrategy(SyncStrategy):
    """`collective`: every worker applies the all-reduced dense gradient, so all keep the same weights and states."""

    def __init__(
        self, state: TrainState, servers: Sequence[RpcClient], settings: PassSettings, group: AllReduceGroup
    ) -> None:
        super().__init__(state, servers, settings)
        self._group = group
        state.dense.reserve(1)  # a worker without rows takes no step, but still applies every update
        self._sums = state.dense.values.new_zeros(state.dense.values.shape[1] + 1)  # the gradients, then the row count

    def push(self, update: StepGradients, threads: ThreadPool) -> None:
        with self.timed():
            pushes = self._submit_each("push", self._gradient_shards(update, with_dense=False))
        rows = len(update.prepared.batch)
        gradient = self.state.dense.summed_gradient(update.num_threads)
        torch.mul(gradient, 1 if self.settings.summed_loss else rows, out=self._sums[:-1])
        self._sums[-1] = rows
        self._update_dense()
        with self.timed():
            self._wait(pushes)

    def finish(self) -> None:
        """Keep contributing zeros to the all-reduce until no worker has rows left."""
        super().finish()
        self._sums.zero_()
        while self._update_dense():
            self._sums.zero_()

    def _wants_dense(self) -> bool:
        return False

    def _update_dense(self) -> bool:
        self._group.all_reduce(self._sums)
        self.reduced_bytes += 2 * self._sums.nbytes
        if rows := int(self._sums[-1].item()):
            state, scale = self.state, self.settings.loss_scale(rows)
            state.updates += 1
            torch.mul(self._sums[:-1], scale, out=state.dense.gradients[0])
            state.dense.update(self.settings.dense_optimizer, state.updates, scale)
        return bool(rows)
