"""Conversion between the values of model fields and Arrow columns."""

import json
import math
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import numpy
import pyarrow
from django.conf import settings
from django.db import models

type AnyField = models.Field[Any, Any]

# Inferred types would differ between blocks, such as one whose values are all null.
_ARROW_TYPES = (
    (models.BooleanField, pyarrow.bool_()),
    (models.IntegerField, pyarrow.int64()),
    (models.FloatField, pyarrow.float64()),
    (models.DateField, pyarrow.date32()),
    (models.TimeField, pyarrow.time64("us")),
    (models.DurationField, pyarrow.duration("us")),
    (models.BinaryField, pyarrow.binary()),
    (models.CharField | models.TextField | models.FileField, pyarrow.string()),
)


def to_arrow_column(values: Sequence[Any], field: AnyField) -> Any:
    """Return the Arrow array for `values`. UUIDs and JSON become text."""
    if isinstance(field, models.UUIDField):
        return pyarrow.array([value and str(value) for value in values], pyarrow.string())
    if isinstance(field, models.JSONField):
        # Arrow would give every object the keys of all the others.
        texts = [
            None if value is None else json.dumps(value, cls=field.encoder) for value in values
        ]
        return pyarrow.array(texts, pyarrow.string())
    try:
        return pyarrow.array(values, _get_arrow_type(field))
    except pyarrow.ArrowInvalid:
        # A computed decimal may have more digits than its output field declares.
        return pyarrow.array(values)


def to_field_value(value: Any, field: AnyField) -> Any:
    """Return the value to assign to `field` for an item of an Arrow column."""
    if isinstance(value, numpy.ndarray):
        return value.tolist()
    if isinstance(field, models.JSONField) and isinstance(value, str):
        return json.loads(value, cls=field.decoder)
    # A batch in NumPy's format has lost its time zone, and holds NaN for a null integer.
    if isinstance(value, datetime) and value.tzinfo is None and settings.USE_TZ:
        return value.replace(tzinfo=UTC)
    if isinstance(value, float) and math.isnan(value) and not isinstance(field, models.FloatField):
        return None
    return value


def _get_arrow_type(field: AnyField) -> Any:
    """Return the Arrow type of `field`, or None if it must be inferred."""
    if isinstance(field, models.DateTimeField):
        return pyarrow.timestamp("us", "UTC" if settings.USE_TZ else None)
    if isinstance(field, models.DecimalField) and field.max_digits:
        decimal_type = pyarrow.decimal128 if field.max_digits <= 38 else pyarrow.decimal256
        return decimal_type(field.max_digits, field.decimal_places)
    return next((arrow for cls, arrow in _ARROW_TYPES if isinstance(field, cls)), None)
