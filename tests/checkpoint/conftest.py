import shutil

import pytest

from tests import tiny


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny.checkpoint("llama"), tmp_path / "single")


@pytest.fixture
def sharded(tmp_path):
    tiny.oracle("llama").save_pretrained(tmp_path / "sharded", max_shard_size="150KB")
    return tmp_path / "sharded"
