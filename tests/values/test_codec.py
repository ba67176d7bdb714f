"""The encoding of typed values, without a database."""

import datetime as dt
import json
import re
import subprocess
import sys
from decimal import Decimal
from enum import IntEnum
from fractions import Fraction
from pathlib import Path
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from django.utils.json import normalize_json
from django.utils.translation import gettext_lazy

from django_ray import EncodedValue, InvalidValue, PayloadTooLarge, UndecodableValue, register_type
from django_ray.payloads import codec
from django_ray.values import registry
from django_ray.values.arrays import ArrayBytes
from tests.app.models import Note
from tests.support.processes import ROOT
from tests.values.tasks import Price

pytestmark = pytest.mark.once

PARIS = ZoneInfo("Europe/Paris")


def round_trip(value):
    return codec.restore(codec.dumps({"nested": [value]}, "value"))["nested"][0]


@pytest.fixture
def private_registry(monkeypatch):
    for name in ("_types_by_name", "_types_by_class_path"):
        monkeypatch.setattr(registry, name, dict(getattr(registry, name)))


@pytest.mark.parametrize(
    "value",
    [
        UUID(int=7),
        Decimal("1.50"),
        Decimal("-0E+3"),
        Decimal("NaN"),
        dt.datetime(2027, 1, 2, 3, 4, 5, 6),
        dt.datetime(2027, 1, 2, tzinfo=dt.UTC),
        dt.datetime(2027, 1, 2, tzinfo=dt.timezone(dt.timedelta(hours=-3.5))),
        dt.datetime(2026, 10, 25, 2, 30, tzinfo=PARIS),
        dt.datetime(2026, 10, 25, 2, 30, tzinfo=PARIS, fold=1),
        dt.datetime.max.replace(tzinfo=PARIS),
        dt.date.min,
        dt.time(1, 2, 3, 4),
        dt.time(1, tzinfo=dt.UTC),
        dt.time(1, tzinfo=PARIS),
        dt.timedelta.max,
        dt.timedelta(microseconds=-1),
        np.float32(0.1),
        np.uint64(2**64 - 1),
        np.True_,
        np.complex64(1j),
        np.datetime64("2027-01-02T03", "ns"),
        Price(Decimal(2), {"inner": Price(Decimal(3), UUID(int=1))}),
    ],
    ids=repr,
)
def test_value_keeps_its_type(value):
    restored = round_trip(value)
    assert (type(restored), repr(restored)) == (type(value), repr(value))


@pytest.mark.parametrize(
    "array",
    [
        np.array([np.nan, -0.0, np.inf], "float16"),
        np.arange(24).reshape(2, 3, 4).T[::2],
        np.arange(3, dtype=">i2"),
        np.zeros((0, 3)),
        np.array(5),
        np.array(["é", "text"]),
        np.array([1, 2], "timedelta64[s]"),
        np.ones(2, np.dtype([("flag", "?"), ("point", "f8", (2,))], align=True)),
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
def test_array_keeps_its_dtype_and_shape_and_is_writable(array):
    restored = round_trip(array)
    np.testing.assert_array_equal(restored, array, strict=True)
    assert restored.flags.writeable


def test_array_is_stored_as_its_bytes():
    array = np.random.default_rng(0).random(30_000)
    assert len(codec.dumps(array, "value")) < array.nbytes * 4 / 3 + 100


def test_each_array_keeps_its_own_bytes_when_keys_are_sorted():
    value = {"b": np.arange(2), "bytes": "text", "a": [np.arange(3), np.int8(4)]}
    encoded = codec.loads(codec.dumps(value, "value"), decode_pure=False)
    assert repr(codec.loads(codec.dumps_canonical(encoded))) == repr(dict(sorted(value.items())))


def test_what_django_accepts_keeps_its_result():
    value = [np.float64(1.5), np.str_("a"), IntEnum("Level", "LOW").LOW, (b"bytes", range(2))]
    expected = json.dumps(normalize_json(value), separators=(",", ":"))
    assert codec.dumps(value, "value") == expected
    assert repr(round_trip([value, UUID(int=1)])[0]) == repr(json.loads(expected))


def test_lookalikes_of_the_encoding_stay_plain():
    text = codec.dumps([UUID(int=1), np.ones(1)], "value")
    lookalikes = [json.loads(text), text, {text: 1}, {'\t"$type"': "uuid"}, {"\t$type": "uuid"}]
    # The first is the text that release 0.1 stored.
    assert codec.restore(json.dumps(lookalikes, separators=(",", ":"))) == lookalikes
    assert round_trip([lookalikes, UUID(int=1)]) == [lookalikes, UUID(int=1)]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({1}, "value[0] is a set, which cannot be stored. Pass list(value)."),
        (gettext_lazy("text"), "Pass str(value)."),
        (Fraction(1, 2), "django_ray.register_type(Fraction, name=..., encode=..., decode=...)"),
        ({UUID(int=1): 1}, "has a UUID as a key; JSON keys are text: use str()."),
        (np.array([{}]), "with the unsupported dtype object. Pass value.tolist()"),
        (np.ma.array([1]), "is a MaskedArray whose subclass would be lost. Pass numpy.asarray"),
        (Note(pk=1), "is a Note that is unsaved or deleted. Call save() first"),
        (Price(Decimal(1), {2}), "encode(value[0])[1] is a set"),
    ],
    ids=range(8),
)
def test_error_says_what_to_write(value, message):
    with pytest.raises(InvalidValue, match=re.escape(message)):
        codec.dumps([value], "value")


def test_registered_value_that_contains_itself_is_rejected():
    price = Price(Decimal(1))
    price.subject = price
    with pytest.raises(InvalidValue, match="is a Price that contains itself"):
        codec.dumps(price, "value")


def test_oversized_array_is_rejected_before_it_is_copied():
    with pytest.raises(PayloadTooLarge):
        codec.dumps(np.broadcast_to(0.0, (2**40,)), "value")


@pytest.mark.parametrize(
    ("type_name", "data", "message"),
    [
        ("os.system", "true", "'os.system' is not registered in this process"),
        ("model", {"model": "os.system", "pk": 1}, "No installed app with label 'os'"),
        ("model", {"model": "app.Note", "pk": "x"}, "must be an integer"),
        ("model", {"model": "app.Note", "pk": 1, "database": "gone"}, "not in DATABASES"),
        ("model", None, "cannot be fetched"),
        (
            "ndarray",
            {"dtype": "|O", "shape": [1], "bytes": ArrayBytes(bytes(8))},
            "raised ValueError",
        ),
        ("datetime", "2027-01-01T00:00:00+00:00[No/Where]", "raised ZoneInfoNotFoundError"),
        ("tests.price", [], "'tests.price' raised TypeError"),
    ],
)
def test_undecodable_value_is_reported_and_can_be_stored_again(type_name, data, message):
    text = codec.dumps([EncodedValue(type_name, data)], "value")
    with pytest.raises(UndecodableValue, match=message):
        codec.restore(text)
    assert codec.dumps(codec.restore(text, is_strict=False), "value") == text


def test_registered_type_covers_subclasses(private_registry):
    register_type(Path, name="path", encode=str, decode=Path)
    assert round_trip(Path("a/b")) == Path("a/b")


def test_failing_encode_function_is_reported(private_registry):
    register_type(Fraction, name="fraction", encode=lambda value: value.missing, decode=Fraction)
    with pytest.raises(InvalidValue, match="whose encode function raised AttributeError"):
        codec.dumps(Fraction(1), "value")


@pytest.mark.parametrize(
    ("cls", "overrides", "message"),
    [
        (Fraction(1), {}, "cls must be a class"),
        (IntEnum("Level", "LOW"), {}, "stored as plain JSON"),
        (Fraction, {"name": "a b"}, "name must be"),
        (Fraction, {"decode": None}, "must be functions"),
        (Fraction, {"name": "uuid"}, "uuid.UUID is registered as 'uuid'"),
        (Price, {}, "is registered as 'tests.price'"),
    ],
)
def test_invalid_registration_is_rejected(private_registry, cls, overrides, message):
    with pytest.raises((TypeError, ValueError), match=message):
        register_type(cls, **{"name": "new", "encode": str, "decode": str} | overrides)


@pytest.mark.process
def test_numpy_is_not_imported_for_other_values():
    script = """
import sys, uuid, django
from django_ray import register_type
django.setup()
import django_ray.testing
from django_ray.payloads import codec
codec.restore(codec.dumps([uuid.uuid4(), 1.5], "value"))
assert "numpy" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
