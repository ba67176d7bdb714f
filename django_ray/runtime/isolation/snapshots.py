"""Detecting and undoing changes to an object's attributes."""

from copy import copy
from typing import Any

from django.utils.functional import cached_property


class AttributeSnapshot:
    """The attributes of `target`. Lists and dicts are compared and restored by content."""

    def __init__(self, target: Any) -> None:
        self._attributes = vars(target)
        self._unset_cached_names = _list_cached_properties(type(target)) - self._attributes.keys()
        self._originals = dict(self._attributes)
        self._saved = {name: _copy_container(value) for name, value in self._attributes.items()}
        self._saved_values = [*self._saved.values()]

    def has_changed(self) -> bool:
        """Return whether any attribute differs from the snapshot."""
        # Several times as fast as comparing the dicts.
        return [*self._attributes.values()] != self._saved_values

    def get_saved(self, name: str) -> Any:
        """Return the value that attribute `name` had."""
        return self._saved[name]

    def restore(self) -> None:
        """Restore the attributes. Cached properties that were computed since are kept."""
        attributes, saved = self._attributes, self._saved
        for name in self._unset_cached_names:
            if name in attributes:
                self._originals[name] = saved[name] = attributes[name]
                self._saved_values.append(saved[name])
                self._unset_cached_names = self._unset_cached_names - {name}
        attributes.clear()
        attributes.update(self._originals)
        if self.has_changed():
            for name, original in self._originals.items():
                # In place, because other objects may refer to the container.
                if type(original) is list:
                    original[:] = saved[name]
                elif type(original) is dict and original != saved[name]:
                    original.clear()
                    original.update(_copy_container(saved[name]))


def _list_cached_properties(owner: type) -> set[str]:
    return {name for name in dir(owner) if isinstance(getattr(owner, name, None), cached_property)}


def _copy_container(value: Any) -> Any:
    if type(value) is dict:
        return {key: _copy_container(item) for key, item in value.items()}
    return copy(value) if type(value) is list else value
