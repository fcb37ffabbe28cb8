import os

import pytest

from tests.support.kafka import create_test_cluster


@pytest.fixture
def kafka(tmp_path):
    with create_test_cluster(tmp_path) as cluster:
        yield cluster


def pytest_configure():
    """A developer's `HALTWIRE_URL` would otherwise send the tests' events and halts to a real worker."""
    for name in list(os.environ):
        if name.startswith("HALTWIRE_") and not name.startswith("HALTWIRE_TEST_"):
            del os.environ[name]


def pytest_collection_modifyitems(items):
    """Start the files that mostly wait for workers first, so that CPU-bound files fill the cores meanwhile."""
    items.sort(key=lambda item: not item.nodeid.startswith(("tests/streams", "tests/operations", "tests/test_docs")))
