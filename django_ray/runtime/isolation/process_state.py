"""Process-wide state that a task can change: streams, environment, settings and the like."""

import gc
import locale
import logging
import os
import random
import signal
import socket
import sys
import time
import warnings
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from django.conf import settings

from django_ray.utils import setter_watch

STREAMS = ("stdin", "stdout", "stderr")
SIGNALS = [signal.Signals[f"SIG{name}"] for name in ("ALRM", "CHLD", "INT", "PIPE", "TERM", "USR1")]


class Property(NamedTuple):
    """One piece of process-wide state, and how to read and write it."""

    name: str
    get: Callable[[], Any]
    set: Callable[[Any], Any]
    #: Libraries do not change it in passing, and a change may carry one task's data to another.
    is_critical: bool = False


class ProcessState:
    """The state that tasks start with. `is_own_process` adds what a test runner may rely on."""

    def __init__(self, *, is_own_process: bool) -> None:
        self._properties = [*_list_properties(), *(_list_own_properties() * is_own_process)]
        self._baseline = self.read()
        self._fingerprint: tuple[Any, ...] | None = None

    def read(self) -> list[Any]:
        """Return the current value of each property."""
        return [each.get() for each in self._properties]

    def has_changed(self) -> bool:
        """Return False only if nothing has changed since `list_changes` found no change."""
        return _read_fingerprint() != self._fingerprint

    def list_changes(self) -> list[Property]:
        """Return the properties that differ from the baseline."""
        changes = [each for each, value in self._zip_baseline() if not _is_current(each, value)]
        if not changes and setter_watch.call_count is not None:
            self._fingerprint = tuple(map(_copy_if_list, _read_fingerprint()))
        return changes

    def restore(self) -> list[Property]:
        """Restore the baseline, and return the properties that could not be restored."""
        for each, value in self._zip_baseline():
            if not _is_current(each, value):
                try:
                    each.set(value)
                except OSError, TypeError, ValueError:
                    continue
        return self.list_changes()

    def adopt_changes(self, before: list[Any]) -> None:
        """Add to the baseline what has changed since `read` returned `before`."""
        self._baseline = [*map(_merge_change, self._baseline, before, self.read(), strict=True)]
        self._fingerprint = None

    def _zip_baseline(self) -> zip[tuple[Property, Any]]:
        return zip(self._properties, self._baseline, strict=True)


def _read_fingerprint() -> tuple[Any, ...]:
    """Return the count of setter calls, and the state that is changed without a setter."""
    streams, logger = (sys.stdin, sys.stdout, sys.stderr), logging.root
    return (
        setter_watch.call_count,
        streams,
        sys.path,
        logger.level,
        logger.handlers,
        warnings.filters,
    )


def _copy_if_list(value: Any) -> Any:
    return [*value] if isinstance(value, list) else value


def _is_current(entry: Property, value: Any) -> bool:
    try:
        return bool(entry.get() == value)
    except OSError:
        return False


def _merge_change(baseline: Any, before: Any, after: Any) -> Any:
    if after == before:
        return baseline
    if baseline != before and isinstance(after, dict):
        changed = {
            key: after[key] for key in after if key not in before or before[key] != after[key]
        }
        return baseline | changed
    if baseline != before and isinstance(after, list):
        return [item for item in after if item in baseline or item not in before]
    return after


def _set_streams(streams: tuple[Any, ...]) -> None:
    vars(sys).update(zip(STREAMS, streams, strict=True))


def _describe_list(owner: Any, name: str, label: str) -> Property:
    def set_items(items: list[Any]) -> None:
        getattr(owner, name)[:] = items

    return Property(f"{label}.{name}", lambda: [*getattr(owner, name)], set_items)


def _update_mapping(target: MutableMapping[str, Any], values: Mapping[str, Any]) -> None:
    for key in target.keys() - values.keys():
        del target[key]
    target.update(values)


def _set_environ(values: dict[str, str]) -> None:
    _update_mapping(os.environ, values)
    time.tzset()


def _set_warning_filters(filters: list[Any]) -> None:
    # This also clears the caches that depend on the filters.
    warnings.resetwarnings()
    warnings.filters.extend(filters)  # type: ignore[attr-defined]


def _list_properties() -> list[Property]:
    root_logger, holder = logging.getLogger(), vars(settings)["_wrapped"]

    def set_settings(values: dict[str, Any]) -> None:
        _update_mapping(vars(holder), values)
        # The assignment clears the cache of the lazy object.
        settings._wrapped = holder

    # With a second argument it sets the locale.
    get_locale = partial(locale.setlocale, locale.LC_ALL)
    return [
        Property(
            "a standard stream", partial(attrgetter(*STREAMS), sys), _set_streams, is_critical=True
        ),
        Property("os.environ", partial(dict, os.environ), _set_environ, is_critical=True),
        Property("the working directory", os.getcwd, os.chdir, is_critical=True),
        Property("settings", vars(holder).copy, set_settings, is_critical=True),
        Property(
            "override_settings",
            partial(vars(settings).get, "_wrapped"),
            partial(setattr, settings, "_wrapped"),
            is_critical=True,
        ),
        _describe_list(sys, "path", "sys"),
        _describe_list(root_logger, "handlers", "the root logger"),
        Property("the log level", partial(getattr, root_logger, "level"), root_logger.setLevel),
        Property(
            "logging.disable", partial(getattr, root_logger.manager, "_disable"), logging.disable
        ),
        _describe_list(warnings, "filters", "warnings")._replace(set=_set_warning_filters),
        Property("the socket timeout", socket.getdefaulttimeout, socket.setdefaulttimeout),
        Property("the recursion limit", sys.getrecursionlimit, sys.setrecursionlimit),
        Property(
            "garbage collection", gc.isenabled, lambda on: (gc.enable if on else gc.disable)()
        ),
        Property("the locale", get_locale, get_locale),
    ]


def _bind_signal(number: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    return partial(signal.getsignal, number), partial(signal.signal, number)


def _list_own_properties() -> list[Property]:
    generator = random.random.__self__  # type: ignore[attr-defined]

    def reseed(_: Any = None) -> None:
        generator.seed()
        # The first call caches a second value, which only `seed` and `gauss` discard.
        generator.gauss()

    reseed()
    get_alarm = partial(signal.getitimer, signal.ITIMER_REAL)
    os.umask(umask := os.umask(0o077))
    properties = [
        Property(f"the {number.name} handler", *_bind_signal(number)) for number in SIGNALS
    ]
    # The only way to read the umask is to set it.
    properties.append(Property("the umask", partial(os.umask, umask), os.umask))
    # An alarm that is already set is the host program's own.
    if not any(get_alarm()):
        properties.append(Property("the alarm", get_alarm, lambda _: signal.alarm(0)))
    return [
        *properties,
        Property(
            "the random seed",
            lambda: generator.gauss_next is None,
            reseed,
        ),
    ]
