import itertools
import logging

import pytest
from django.core.files.storage import storages

_buckets = itertools.count()


@pytest.fixture
def configure(settings):
    """Adds DJANGO_RAY keys."""

    def add(**keys):
        settings.DJANGO_RAY = {**getattr(settings, "DJANGO_RAY", {}), **keys}

    return add


@pytest.fixture
def small_rows(configure):
    configure(MAX_INLINE_BYTES=100)


@pytest.fixture
def use_storage(settings, configure, small_rows):
    def use(backend, **options):
        settings.STORAGES = {**settings.STORAGES, "blobs": {"BACKEND": backend, "OPTIONS": options}}
        configure(PAYLOAD_STORAGE="blobs")
        return storages["blobs"]

    return use


@pytest.fixture
def files(use_storage, tmp_path):
    return use_storage("tests.payloads.support.FlakyStorage", location=str(tmp_path / "blobs"))


@pytest.fixture(scope="session")
def s3_url():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def s3(use_storage, s3_url, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    storage = use_storage(
        "storages.backends.s3.S3Storage",
        endpoint_url=s3_url,
        bucket_name=f"payloads-{next(_buckets)}",
        access_key="dummy-id",
        secret_key="dummy-secret",
        region_name="us-east-1",
        addressing_style="path",
        proxies={},
    )
    storage.bucket.create()
    return storage


ON_S3 = pytest.param("s3", marks=pytest.mark.once)


@pytest.fixture(params=["files", ON_S3])
def storage(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["small_rows", "files", ON_S3])
def anywhere(request):
    """The storage that payloads go to, or None for the database."""
    return request.getfixturevalue(request.param)
