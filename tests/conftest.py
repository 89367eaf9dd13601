import logging

import pytest
from hypothesis import HealthCheck, settings
from support import PROJECT

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch, caplog):
    """Each test has a current folder of its own, and hears all that slotrec logs."""
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "slotrec")


@pytest.fixture
def shared():
    folder = PROJECT.parent / "shared"
    if not folder.is_dir():
        pytest.skip("../shared, which holds third parties' files, is absent")
    return folder
