"""Querysets as Ray Datasets. Only the last test starts Ray; the others call its tasks directly."""

import datetime as dt
from decimal import Decimal
from uuid import UUID

import numpy as np
import pyarrow as pa
import pytest
from django.contrib.auth.models import Group, Permission, User
from django.db import connections, models
from django.db.models import Count, Window
from django.db.models.functions import Length, RowNumber

from django_ray import wait_result
from django_ray.contrib.ray_data import read_queryset
from django_ray.contrib.ray_data.columns import to_arrow_column, to_field_value
from django_ray.contrib.ray_data.reading import QuerySetSource
from django_ray.contrib.ray_data.writing import QuerySetSink
from django_ray.models import PayloadChunk
from tests.app.models import Note
from tests.contrib.ray_data_tasks import fill_first_names

pytestmark = pytest.mark.django_db(transaction=True)


def read_blocks(source):
    return [block for read_task in source.get_read_tasks(1) for block in read_task()]


def write_columns(target, unique_fields=("pk",), **columns):
    return QuerySetSink(target, unique_fields).write([pa.table(columns)], None)


def list_notes():
    return list(Note.objects.order_by("pk").values_list("pk", "text"))


def test_ranges_cover_each_row_once_despite_gaps_and_later_inserts():
    Note.objects.bulk_create(Note(pk=pk, text="x" * pk) for pk in (2, 3, 5, 50, 51, 90))
    queryset = Note.objects.exclude(pk=5).annotate(length=Length("text")).values("length", "id")
    source = QuerySetSource(queryset, 2)
    Note.objects.create(pk=99, text="x" * 99)
    assert [block.to_pydict() for block in read_blocks(source)] == [
        {"length": keys, "id": keys} for keys in ([2, 3], [50, 51], [90, 99])
    ]


def test_composite_keys_are_read_and_written():
    keys = {"payload_key": ["a", "a", "b"], "number": [1, 2, 1]}
    for text in ("old", "new"):
        assert write_columns(PayloadChunk, **keys, text=[text] * 3) == 3
    blocks = read_blocks(QuerySetSource(PayloadChunk.objects.all(), 1))
    assert (len(blocks), pa.concat_tables(blocks).to_pydict()) == (3, keys | {"text": ["new"] * 3})


def test_schema_does_not_depend_on_the_rows():
    queryset = User.objects.annotate(group_count=Count("groups"))
    (empty,) = read_blocks(QuerySetSource(queryset, 10))
    user = User.objects.create(username="ada")
    (block,) = read_blocks(QuerySetSource(queryset, 10))
    assert (empty.num_rows, empty.schema) == (0, block.schema)
    assert block.to_pylist() == list(queryset.filter(pk=user.pk).values())


@pytest.mark.once
@pytest.mark.parametrize(
    ("field", "value"),
    [
        (models.UUIDField(), UUID(int=1)),
        (models.JSONField(), {"key": [1, None]}),
        (models.JSONField(), "text"),
        (models.DecimalField(max_digits=5, decimal_places=2), Decimal("1.50")),
        (models.DecimalField(max_digits=2, decimal_places=1), Decimal("100.125")),
        (models.DateField(), dt.date(2027, 1, 2)),
        (models.DurationField(), dt.timedelta(microseconds=1)),
    ],
    ids=lambda each: type(each).__name__,
)
def test_field_values_round_trip(field, value):
    items = to_arrow_column([value, None], field).to_pylist()
    assert [field.to_python(to_field_value(item, field)) for item in items] == [value, None]


@pytest.mark.once
def test_values_from_numpy_batches_are_converted():
    assert to_field_value(np.ones(2, "f4"), models.JSONField()) == [1.0, 1.0]
    assert to_field_value(float("nan"), models.IntegerField()) is None


@pytest.mark.once
def test_querysets_that_cannot_be_split_are_rejected():
    notes = Note.objects.all()
    for queryset in (
        notes[:5],
        notes.union(notes),
        notes.values("text").distinct(),
        notes.values("text").annotate(count=Count("pk")),
        notes.annotate(number=Window(RowNumber())),
    ):
        with pytest.raises(ValueError, match="cannot be split by primary key"):
            QuerySetSource(queryset, 10)
    with pytest.raises(ValueError, match="rows_per_block must be"):
        QuerySetSource(notes, 0)


@pytest.mark.once
def test_reading_never_starts_ray(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    with pytest.raises(RuntimeError, match="needs Ray"):
        read_queryset(Note.objects.all())


def test_write_inserts_and_updates_and_the_last_duplicate_wins():
    Note.objects.bulk_create([Note(1, "old"), Note(2, "untouched")])
    assert write_columns(Note, id=[1, 3, 3], text=["new", "first", "last"]) == 2
    assert list_notes() == [(1, "new"), (2, "untouched"), (3, "last")]


def test_write_by_other_unique_fields_keeps_absent_columns():
    user = User.objects.create(username="ada", last_name="kept")
    write_columns(User, ["username"], username=["ada", "bob"], first_name=["Ada", "Bob"])
    names = User.objects.order_by("username").values_list("first_name", "last_name")
    assert list(names) == [("Ada", "kept"), ("Bob", "")]
    assert User.objects.get(username="ada").pk == user.pk
    for _ in range(2):
        write_columns(Group, ["name"], name=["only"])
    assert Group.objects.count() == 1


@pytest.mark.django_db
def test_rows_without_a_required_column_are_only_updated(monkeypatch):
    # The permissions outlive each test, so this one must roll back.
    monkeypatch.setattr(connections["default"], "close", lambda: None)
    permission = Permission.objects.first()
    assert write_columns(Permission, id=[permission.pk, 10**6], name=["new", "absent"]) == 1
    assert list(Permission.objects.filter(name__in=["new", "absent"])) == [permission]


@pytest.mark.once
def test_invalid_writes_are_rejected():
    with pytest.raises(ValueError, match=r"app\.Note has no column 'score'"):
        write_columns(Note, id=[1], score=[1])
    with pytest.raises(ValueError, match="The dataset has no column 'id'"):
        write_columns(Note, text=["a"])
    with pytest.raises(ValueError, match="must not be filtered"):
        write_columns(Note.objects.filter(text="a"), id=[1])
    assert list_notes() == []


@pytest.mark.once
def test_task_transforms_a_table_on_ray(start_worker):
    staff_user, *users = (User.objects.create(username=name) for name in ("staff", "a", "b", "c"))
    start_worker("--local", "--concurrency=1", TASK_MODULES=[fill_first_names.func.__module__])
    result = wait_result(fill_first_names.enqueue(staff_user), 150)
    assert (result.errors, result.return_value) == ([], 3)
    assert list(User.objects.order_by("pk").values_list("first_name", "date_joined")) == [
        ("", staff_user.date_joined),
        *((user.username.upper(), user.date_joined) for user in users),
    ]
