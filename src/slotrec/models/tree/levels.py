"""A vocabulary's tree, level by level."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn


class Level(nn.Module):
    """nodes: their ids, sorted. children_of: for each node of the level above, its own places here, and then -1."""

    nodes: Tensor
    children_of: Tensor

    def __init__(self, parents: NDArray[np.int64], nodes: NDArray[np.int64]) -> None:
        """Each item's parent, by its place in the level above, and its node here."""
        super().__init__()
        self.ids, firsts, self.of_items = np.unique(nodes, return_index=True, return_inverse=True)
        order = np.argsort(parents[firsts], kind="stable")
        above = parents[firsts][order]
        children = np.full((above[-1] + 1, np.bincount(above).max()), -1)
        children[above, np.arange(above.size) - above.searchsorted(above)] = order
        self.register_buffer("nodes", torch.from_numpy(self.ids), persistent=False)
        self.register_buffer("children_of", torch.from_numpy(children), persistent=False)

    def sample(self, items: NDArray[np.int64], negatives: int, generator: np.random.Generator) -> NDArray[np.int64]:
        """[rows, 1 + negatives]: the node of each item, which is a place in the vocabulary, and others at random."""
        own, size = self.of_items[items][:, None], self.ids.size
        others = (own + generator.integers(1, max(size, 2), (items.size, negatives * (size > 1)))) % size
        return self.ids[np.hstack([own, others])]


def levels_of(paths: NDArray[np.int64]) -> list[Level]:
    levels, parents = [], np.zeros(len(paths), np.int64)
    for nodes in paths.T:
        levels.append(Level(parents, nodes))
        parents = levels[-1].of_items
    return levels
