"""Losses of a positive's score against those of negatives."""

from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from slotrec.models.inputs import Inputs

Loss = Literal["softmax", "bpr", "hinge", "warp", "top1", "logistic"]

_SCORES_AT_ONCE = 1 << 19  # so that they stay in a core's cache
_LEAST_ROWS, _NONE = 64, -1e30


def weighted_mean(losses: Tensor, inputs: Inputs) -> Tensor:
    return (losses if (weight := inputs.weight) is None else losses * weight).mean()


def pairwise_loss(kind: Loss, positive: Tensor, negatives: Tensor, valid: Tensor, margin: float) -> Tensor:
    """[rows], from [rows] and [rows, negatives], of which only the `valid` count."""
    softplus, gaps = nn.functional.softplus, negatives - positive[:, None]
    if kind == "softmax":
        return softplus(gaps.masked_fill(~valid, _NONE).logsumexp(1))
    if kind == "logistic":
        return softplus(-positive) + (softplus(negatives) * valid).sum(1)
    if kind == "warp":  # the hinge of the first negative that is within the margin
        violating = (gaps + margin > 0) & valid
        return ((gaps + margin) * (violating & (violating.cumsum(1) == 1))).sum(1)
    if kind == "top1":
        terms = gaps.sigmoid() + negatives.square().sigmoid()
    else:
        terms = softplus(gaps) if kind == "bpr" else (gaps + margin).relu()
    return (terms * valid).sum(1) / valid.sum(1).clamp(min=1)


def shared_softmax_loss(queries: Tensor, positive: Tensor, items: Tensor, offsets: Tensor, own: Tensor) -> Tensor:
    """[rows]: cross-entropy against all `items`, whose scores are raised by `offsets`.

    `own` is the place among them of each row's positive, which is no negative of that row, or -1.
    """
    with torch.autocast(queries.device.type, enabled=False):
        rest = _LogPartition.apply(queries.float(), items.float(), offsets, own)
    return nn.functional.softplus(rest - positive)


class _LogPartition(torch.autograd.Function):
    """logsumexp(queries @ items.T + offsets), in blocks and in place: autograd would make five copies of the scores."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, items: Tensor, offsets: Tensor, own: Tensor) -> Tensor:
        size = max(_SCORES_AT_ONCE // len(items), _LEAST_ROWS) if queries.is_cpu else max(len(queries), 1)
        ctx.blocks, logs = [], []
        for block, places in zip(queries.split(size), own.split(size), strict=True):
            scores = torch.addmm(offsets, block, items.T)
            rows = (places >= 0).nonzero().squeeze(1)
            scores[rows, places[rows]] = _NONE
            most = scores.amax(1, keepdim=True)
            sums = scores.sub_(most).clamp_(min=-60).exp_().sum(1, keepdim=True)  # far below, exp is slow
            logs.append((most + sums.log()).squeeze(1))
            if any(ctx.needs_input_grad):
                ctx.blocks.append((block, scores, sums))
        ctx.size = size
        ctx.save_for_backward(items)
        return torch.cat(logs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *flowing: Tensor) -> tuple[Tensor | None, ...]:
        (items,) = ctx.saved_tensors
        to_queries, to_items = [], torch.zeros_like(items)
        for (block, powers, sums), gradient in zip(ctx.blocks, flowing[0].split(ctx.size), strict=True):
            scale = gradient[:, None] / sums
            to_queries.append((powers @ items).mul_(scale))
            to_items.addmm_(powers.T, block * scale)
        return torch.cat(to_queries), to_items, None, None
