import pkgutil

import pytest

from slotrec.api import load_config
from slotrec.api.precompiling import kernels_to_compile
from slotrec.kernels.jit import Kernel


@pytest.mark.parametrize(
    ("model", "has_layers", "has_updates"),
    [("deepfm", True, True), ("own.py", True, True), ("FM", False, True), ("blend", False, False)],
)
def test_only_the_kernels_of_the_jobs_model_are_compiled_ahead(model, has_layers, has_updates):
    config = {
        "dataset": [{"name": "train", "data_path": "rows", "sparse_slots": "click user"}],
        "phase": [{"name": "train", "model": model}],
        "runner": [{"name": "train"}],
    }
    names = [name for group in kernels_to_compile(load_config(config)) for name in group]
    assert all(isinstance(pkgutil.resolve_name(name), Kernel) for name in names)
    assert ("slotrec.kernels.linear:linear_forward" in names) == has_layers
    assert ("slotrec.embeddings.optimizers:_update_rows" in names) == has_updates
