"""Saving, reading and deleting artifacts."""

import io
import tracemalloc

import numpy as np
import pytest
from asgiref.sync import async_to_sync
from django.core.exceptions import ImproperlyConfigured
from django.core.files.base import ContentFile

from django_ray import (
    Artifact,
    InvalidValue,
    asave_artifact,
    operations,
    save_artifact,
    send_signal,
)
from django_ray.exceptions import PayloadCorrupt, PayloadUnavailable
from django_ray.models import ArtifactPart, ArtifactReference, StoredArtifact, TaskInputPayload
from django_ray.operations import OperationError
from django_ray.payloads import artifact_store
from django_ray.testing import advance_clock, drain
from tests.admin.helpers import ADMIN_URL
from tests.app.tasks import echo
from tests.payloads.support import (
    dump_stored_data,
    list_stored_objects,
    open_transaction,
    run_and_roll_back,
    run_cleanup,
)
from tests.values import tasks

pytestmark = pytest.mark.django_db(transaction=True)

PART_BYTES = 1000
CONTENT = b"confidential " * 200
OLD_KEY, NEW_KEY = "o" * 32, "n" * 32


@pytest.fixture(autouse=True)
def small_parts(monkeypatch, configure, tmp_path):
    monkeypatch.setattr(artifact_store, "PART_BYTES", PART_BYTES)
    configure(ARTIFACT_CACHE_DIRECTORY=str(tmp_path / "cache"))


@pytest.fixture
def storage(files, configure):
    configure(MAX_INLINE_BYTES=None)
    return files


def list_cached_ids(tmp_path):
    return {path.stem for path in tmp_path.glob("cache/*/*")}


def assert_nothing_is_stored(storage):
    models = (StoredArtifact, ArtifactPart, ArtifactReference, TaskInputPayload)
    assert [model.objects.count() for model in models] == [0] * len(models)
    assert list_stored_objects(storage) == set()


@pytest.mark.once
def test_artifact_passes_through_s3_and_is_deleted_with_its_task(s3, run_task):
    array = np.arange(300.0)
    result = run_task(echo.enqueue({"array": save_artifact(array)}))
    np.testing.assert_array_equal(result.return_value["array"].load(), array, strict=True)
    assert len(list_stored_objects(s3)) >= 3
    operations.delete_tasks([result.id])
    assert_nothing_is_stored(s3)


@pytest.mark.once
def test_bytes_and_files_round_trip(storage):
    for content in (CONTENT, CONTENT[:PART_BYTES], b""):
        for source in (content, bytearray(content), io.BytesIO(content), ContentFile(content)):
            artifact = save_artifact(source)
            assert (artifact.load(), artifact.size) == (content, len(content))


@pytest.mark.once
def test_stream_seeks_across_parts(storage):
    with save_artifact(CONTENT).open() as file:
        assert (file.seek(-5, io.SEEK_END), file.read()) == (len(CONTENT) - 5, CONTENT[-5:])
        assert (file.seek(990), file.read(20)) == (990, CONTENT[990:1010])
        with pytest.raises(ValueError, match="Cannot seek"):
            file.seek(-1)


@pytest.mark.once
def test_arrays_load_as_read_only_memory_maps(storage):
    matrix = np.arange(600, dtype="f4").reshape(20, 30)
    for array in (
        matrix,
        matrix.T,
        matrix[::2, ::3],
        matrix[:0],
        np.array(1),
        np.ones(2, "i1,M8[s]"),
    ):
        artifact = save_artifact(array)
        loaded = artifact.load()
        np.testing.assert_array_equal(loaded, array, strict=True)
        np.testing.assert_array_equal(np.load(artifact.open()), array, strict=True)
        assert (type(loaded), loaded.flags.writeable) == (np.memmap, False)


@pytest.mark.once
def test_async_functions_round_trip(storage):
    async def save_and_read():
        artifact = await asave_artifact(CONTENT)
        return await artifact.aload(), (await artifact.aopen()).read()

    assert async_to_sync(save_and_read)() == (CONTENT, CONTENT)


@pytest.mark.once
def test_memory_does_not_grow_with_the_content(storage, configure, monkeypatch):
    monkeypatch.setattr(artifact_store, "PART_BYTES", 2**20)
    configure(ENCRYPTION_KEYS=[NEW_KEY])
    source = io.BytesIO(bytes(24 * 2**20))
    save_artifact(b"imports").load()
    tracemalloc.start()
    try:
        with save_artifact(source).open() as file:
            byte_count = sum(map(len, iter(lambda: file.read(2**18), b"")))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (byte_count, peak_bytes < 8 * 2**20) == (24 * 2**20, True)


@pytest.mark.once
def test_cache_serves_repeated_loads_and_evicts_old_arrays(storage, configure, tmp_path):
    first, second = (save_artifact(np.full(100, number)) for number in (1, 2))
    configure(ARTIFACT_CACHE_BYTES=first.size)
    mapped = first.load()
    storage.failing = ["open"]
    assert first.load().sum() == 100
    with pytest.raises(PayloadUnavailable):
        second.load()
    storage.failing = []
    assert (second.load().sum(), mapped.sum()) == (200, 100)
    assert list_cached_ids(tmp_path) == {second.id}


@pytest.mark.once
def test_cache_that_others_can_write_is_refused(storage, tmp_path):
    artifact = save_artifact(np.ones(1))
    artifact.load()
    next(tmp_path.glob("cache/*")).chmod(0o777)
    with pytest.raises(PermissionError, match="ARTIFACT_CACHE_DIRECTORY"):
        artifact.load()


@pytest.mark.once
def test_invalid_content_and_missing_storage_are_reported():
    for content in ("text", io.StringIO("text"), [1]):
        with pytest.raises(InvalidValue, match="content must be a NumPy array, bytes or"):
            save_artifact(content)
    with pytest.raises(InvalidValue, match="unsupported dtype object"):
        save_artifact(np.array([{}]))
    with pytest.raises(ImproperlyConfigured, match="PAYLOAD_STORAGE"):
        save_artifact(CONTENT)
    with pytest.raises(ValueError, match="32 hexadecimal digits"):
        Artifact("../name", 1, "array")


@pytest.mark.once
@pytest.mark.parametrize("keys", [[], [NEW_KEY]], ids=["plain", "encrypted"])
def test_altered_part_is_detected(storage, configure, keys):
    configure(ENCRYPTION_KEYS=keys)
    artifact = save_artifact(CONTENT)
    first, second = (ArtifactPart.objects.get(start=start).payload for start in (0, PART_BYTES))
    storage.delete(second.location)
    storage.save(second.location, storage.open(first.location))
    with pytest.raises(PayloadCorrupt, match="does not match its digest"):
        artifact.load()


def test_encryption_and_key_rotation_cover_artifacts(storage, configure, tmp_path):
    configure(ENCRYPTION_KEYS=[OLD_KEY])
    artifact = save_artifact(np.frombuffer(CONTENT, "u1"))
    result = echo.enqueue(artifact)
    assert artifact.load().tobytes() == CONTENT
    assert "confidential" not in dump_stored_data(storage)
    assert list_cached_ids(tmp_path) == set()
    with artifact.open() as opened_earlier:
        configure(ENCRYPTION_KEYS=[NEW_KEY, OLD_KEY])
        operations.reencrypt()
        assert opened_earlier.read().endswith(CONTENT)
    configure(ENCRYPTION_KEYS=[NEW_KEY])
    drain()
    result.refresh()
    assert result.return_value.load().tobytes() == CONTENT
    operations.delete_tasks([result.id])
    assert_nothing_is_stored(storage)


def test_artifact_is_deleted_with_the_last_task_that_holds_it(storage, run_task):
    saving = run_task(tasks.save_text.enqueue("text"))
    artifact = saving.return_value
    holders = [saving, run_task(tasks.resume_from_checkpoint.enqueue(tasks.Price(1, artifact)))]
    run_cleanup(after="2h")
    for holder in holders:
        assert artifact.load() == b"text"
        operations.delete_tasks([holder.id])
    assert_nothing_is_stored(storage)
    with pytest.raises(PayloadCorrupt, match="no longer exists"):
        artifact.load()
    with pytest.raises(InvalidValue, match="no longer exists"):
        echo.enqueue(artifact)
    assert_nothing_is_stored(storage)


def test_artifacts_pass_through_fan_outs_and_signals(storage, run_task):
    run = tasks.pass_artifacts.start(["a", "b"])
    drain()
    send_signal(run.id, "suffix", save_artifact(b"!"))
    assert run_task(run).return_value == ["a!", "b!"]
    run_cleanup(after="2h")
    assert StoredArtifact.objects.count() == 3
    operations.delete_tasks([run.id])
    assert_nothing_is_stored(storage)


def test_unreferenced_artifact_is_kept_for_an_hour_or_until_its_task_ends(storage, run_task):
    result, unused = tasks.save_then_snooze.enqueue(), save_artifact(CONTENT)
    run_cleanup(after="50m")
    assert unused.load() == CONTENT
    run_cleanup(after="2h")
    assert [row.id for row in StoredArtifact.objects.all()] == [tasks.received[0].id]
    run_cleanup(after="1d")
    assert run_task(result).return_value == "kept"
    assert_nothing_is_stored(storage)


@pytest.mark.postgres
def test_cleanup_skips_an_artifact_that_an_open_transaction_enqueues(storage, run_task):
    artifact = save_artifact(b"text")
    with open_transaction(lambda: tasks.load_text.enqueue(artifact)) as result:
        run_cleanup(after="2h")
    assert run_task(result).return_value == "text"


def test_purging_an_input_frees_its_artifact(storage, run_task):
    run_task(tasks.load_text.enqueue(save_artifact(b"text")))
    advance_clock("2d")
    operations.purge_inputs("1d", delete=True)
    assert (StoredArtifact.objects.count(), list_stored_objects(storage)) == (0, set())


def test_interrupted_and_rolled_back_saves_leave_nothing(storage):
    class BrokenFile(io.BytesIO):
        def read(self, size):
            if self.tell():
                raise OSError("read failed")
            return super().read(size)

    with pytest.raises(OSError, match="read failed"):
        save_artifact(BrokenFile(CONTENT))
    assert_nothing_is_stored(storage)
    run_and_roll_back(lambda: save_artifact(CONTENT))
    advance_clock("2d")
    assert operations.purge_inputs("1d", delete=True).orphans == 3
    assert list_stored_objects(storage) == set()


@pytest.mark.once
def test_schedule_cannot_hold_an_artifact(storage):
    with pytest.raises(OperationError, match="cannot hold an artifact"):
        operations.save_schedule("name", echo, every="1h", args=[save_artifact(b"")])


@pytest.mark.once
def test_operators_see_the_reference_and_cannot_download_a_part(storage, admin_client):
    artifact = save_artifact(b"text")
    details = operations.inspect_task(echo.enqueue(artifact).id)
    assert details["args"] == [f"<artifact {artifact.id} (bytes, 4 bytes)>"]
    key = ArtifactPart.objects.get().payload_id
    response = admin_client.get(f"{ADMIN_URL}/taskinputpayload/{key}/content.json")
    assert "part of an artifact" in response.content.decode()
