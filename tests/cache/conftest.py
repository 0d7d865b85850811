import shutil
import uuid

import pytest

from deferfuse.cache.tiers import tier2_root


@pytest.fixture
def tier2_name():
    name = f"test-{uuid.uuid4().hex}"
    yield name
    shutil.rmtree(tier2_root() / name, ignore_errors=True)
