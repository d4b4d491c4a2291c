import pytest
import torch

torch.set_num_threads(1)


@pytest.fixture
def said(caplog):
    """For each warning that Treadle has given so far, whether it holds this text."""
    return lambda text: [text in record.message for record in caplog.records if record.name == "treadle"]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    """Runs write under the current folder, and users' modules are looked for there."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
