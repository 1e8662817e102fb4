import pytest


@pytest.fixture
def open_pool(make_pool, store):
    return lambda **options: make_pool(**{"store": store.location} | options)
