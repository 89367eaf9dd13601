"""From a table's columns to a batch: the one transform that training, scoring and predicting all run."""

from slotrec.features.cells import Cells
from slotrec.features.fitting import fit_transform
from slotrec.features.recipe import Recipe
from slotrec.features.transform import Transform

__all__ = ["Cells", "Recipe", "Transform", "fit_transform"]
