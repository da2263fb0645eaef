import os
from pathlib import Path

import pytest

# Files are tested side by side, one process a core.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def repository():
    return Path(__file__).resolve().parents[1]
