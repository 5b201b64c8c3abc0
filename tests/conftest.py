"""Settings of every test. Import no large library here, since `make test-fast` would load it too."""

import gc
import os
import tempfile

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
os.environ["HF_HUB_OFFLINE"] = "1"


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=1, help="How many times the fault tests kill each type of run.")


def pytest_configure(config):
    """Give each test process a temporary dataset cache. `datasets` reads the variable when it is imported."""
    cache_directory = tempfile.TemporaryDirectory(prefix="hf-dihcl-datasets-", ignore_cleanup_errors=True)
    os.environ["HF_DATASETS_CACHE"] = cache_directory.name
    config.add_cleanup(cache_directory.cleanup)


@pytest.fixture(autouse=True, scope="session")
def freeze_imported_objects():
    """Exclude the imported libraries from garbage collection, which every `train()` call runs."""
    gc.freeze()
