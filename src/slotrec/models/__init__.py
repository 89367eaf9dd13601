"""The interface for writing a model, and the built-in models.

`base` has `Model`, `inputs` what its `forward` gets, and `layers/` and `bases/` what the built-in models share.
To add a built-in model, write its file in a family's folder, such as `rank/`, and list it in `core/registry.py`.
Another package adds a model through the entry point group `slotrec.models`.
"""

from slotrec.core import Batch, Ragged, Schema, TableSpec, Unpooled
from slotrec.models.base import Axis, Model, RetrievalModel
from slotrec.models.inputs import Inputs, Sequence
from slotrec.models.layers.mlp import MLP, BatchNorm, Dropout, Linear
from slotrec.models.layers.sequence import ActivationUnit, SelfAttention, packed_apply
from slotrec.models.losses import shared_softmax_loss

__all__ = [
    "MLP",
    "ActivationUnit",
    "Axis",
    "Batch",
    "BatchNorm",
    "Dropout",
    "Inputs",
    "Linear",
    "Model",
    "Ragged",
    "RetrievalModel",
    "Schema",
    "SelfAttention",
    "Sequence",
    "TableSpec",
    "Unpooled",
    "packed_apply",
    "shared_softmax_loss",
]
