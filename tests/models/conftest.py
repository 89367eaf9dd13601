import pytest


@pytest.fixture(autouse=True)
def threads_cost_nothing(monkeypatch):
    """Have a fused step use the threads that it is given, although the tests' models are too small to need them."""
    monkeypatch.setattr("slotrec.training.step.cpu._THREAD_COST", 1)
