import pytest

from tests.support import hub as stand_in


@pytest.fixture
def hub(plain_folder, tmp_path, monkeypatch):
    """The Hub's stand-in, with a plain model as `maker/base`."""
    monkeypatch.chdir(tmp_path)
    with stand_in.in_this_process(tmp_path / "cache") as server:
        server.repos["maker/base"] = {path.name: path.read_bytes() for path in plain_folder.iterdir()}
        yield server
