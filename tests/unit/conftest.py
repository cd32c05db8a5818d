import os
import sys
import tempfile

import pytest
from in_memory import MemoryWandb

from tbshim._reading import journal_stream


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("WANDB_", "TBSHIM_", "SLURM_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(journal_stream, "_MIN_BYTES_TO_INDEX", 0)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # most of a short test's time
    yield
    assert not {"torch", "wandb"} & sys.modules.keys()


@pytest.fixture
def logs(tmp_path):
    return tmp_path / "logs"


@pytest.fixture
def wandb():
    return MemoryWandb()
