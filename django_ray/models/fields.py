"""Field types that the tables share."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from django.db import models
from django.db.backends.base.base import BaseDatabaseWrapper

from django_ray.utils import clock

if TYPE_CHECKING:
    DateTimeField = models.DateTimeField[Any, Any]
else:
    DateTimeField = models.DateTimeField


class InstantField(DateTimeField):
    """A datetime that is stored as UTC whatever USE_TZ says, so clock changes cannot move it."""

    def get_db_prep_value(
        self, value: Any, connection: BaseDatabaseWrapper, prepared: bool = False
    ) -> Any:
        if not prepared:
            value = self.get_prep_value(value)
        if not isinstance(value, datetime):
            return value
        utc_value = datetime.fromtimestamp(clock.to_seconds(value), UTC)
        if connection.features.supports_timezones:
            return utc_value
        return utc_value.replace(tzinfo=None).isoformat(" ", "microseconds")

    def from_db_value(
        self, value: datetime | None, expression: Any, connection: BaseDatabaseWrapper
    ) -> datetime | None:
        if value is None or connection.features.supports_timezones:
            return value
        return clock.to_datetime(value.replace(tzinfo=UTC).timestamp())


def define_foreign_key(to: str, related_name: str = "+", **options: Any) -> Any:
    """Return a foreign key without a database constraint or an index of its own.

    Checking a constraint reduces the drain rate by a fifth, and locks rows that a user's open
    transaction must not hold. The package's own statements maintain referential integrity.
    """
    return models.ForeignKey(
        to,
        on_delete=models.DO_NOTHING,
        related_name=related_name,
        db_constraint=False,
        db_index=False,
        **options,
    )
