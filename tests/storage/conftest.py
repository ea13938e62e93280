import os
import uuid

import pytest

from tests.storage.server import Server, use_endpoint


@pytest.fixture(scope="session")
def _server():
    before, server = dict(os.environ), Server()
    use_endpoint(server.endpoint)
    yield server
    server.close()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update({name: value for name, value in before.items() if name.startswith("AWS_")})


@pytest.fixture
def server(_server):
    _server.requests.clear()
    yield _server
    _server.answer = lambda method, path: None
    _server.denies = lambda *request: False


@pytest.fixture
def s3(server):
    import fsspec

    return fsspec.filesystem("s3", use_listings_cache=False)


@pytest.fixture
def bucket(s3):
    s3.mkdir(name := f"bucket-{uuid.uuid4().hex[:8]}")
    return f"s3://{name}"
