"""One function masks secrets for rows, log records, mail to ADMINS and traces."""

import io
import logging
from urllib.parse import quote

import pytest
from django.utils.log import AdminEmailHandler
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from django_ray.redaction import MASK, log_records, redact
from django_ray.tracing import providers

pytestmark = pytest.mark.once

SECRET = "n0t&s0@s3cret'4711"
URL_SECRET = "token-in-url-4711"


@pytest.fixture
def log(settings):
    """A project's logger, whose records are masked as in a runner."""
    settings.SECRET_KEY = SECRET
    make_record = logging.getLogRecordFactory()

    def make_masked_record(*args, **kwargs):
        log_records.mask_record(record := make_record(*args, **kwargs))
        return record

    logging.setLogRecordFactory(make_masked_record)
    yield logging.Logger("shop.tasks", logging.DEBUG)
    logging.setLogRecordFactory(make_record)


def log_chained_error(log):
    try:
        try:
            raise OSError(f"GET https://api.test/v1?api_key={URL_SECRET}")
        except OSError as error:
            raise ValueError(f"cannot sign with {SECRET}") from error
    except ValueError:
        log.exception("signing with %s failed", SECRET)


@pytest.mark.filterwarnings("ignore:.*EMAIL_HOST_PASSWORD")
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("SECRET_KEY", SECRET),
        ("SECRET_KEY_FALLBACKS", [SECRET]),
        ("EMAIL_HOST_PASSWORD", SECRET),
        ("STRIPE_API_KEY", SECRET.encode()),
        ("API_KEYS", {"stripe": SECRET}),
        ("PROVIDERS", [{"APP": {"client_secret": SECRET}}]),
        ("BROKER_URL", f"redis://:{quote(SECRET)}@localhost/0"),
    ],
)
def test_secrets_from_settings_are_masked_in_each_encoding(settings, name, value):
    setattr(settings, name, value)
    assert redact(f"with {SECRET}, q={quote(SECRET, safe='')}") == f"with {MASK}, q={MASK}"
    assert "s3cret" not in redact(repr(f'"\n{SECRET}'))


@pytest.mark.parametrize(
    "name", ["api_key", "apiKey", "access_token", "X-Amz-Signature", "sig", "key", "password"]
)
def test_secret_query_parameters_are_masked(name):
    assert redact(f"'/v1?page=2&{name}=abc123&q=x'") == f"'/v1?page=2&{name}={MASK}&q=x'"


def test_ordinary_text_is_unchanged(settings):
    settings.CACHE_MIDDLEWARE_KEY_PREFIX = "shopping"
    settings.DEFAULT_ROUTING_KEY = "default"
    text = "shopping default /v1?monkey=1&keyword=a login(password=password) " + str(
        settings.PASSWORD_HASHERS
    )
    assert redact(text) == text


@pytest.mark.parametrize("unit", ["?a", "?key", "://a:", "&a_", "a", "Bearer "])
def test_megabyte_of_near_matches_is_unchanged(unit):
    text = unit * (2**20 // len(unit))
    assert redact(text) == text


def test_records_of_any_logger_and_level_are_masked(log):
    class OwnTracebacks(logging.Formatter):
        def format(self, record):
            return f"{record.getMessage()} {record.exc_info and record.exc_info[1]}"

    for formatter in (logging.Formatter(), OwnTracebacks()):
        log.handlers = [handler := logging.StreamHandler(stream := io.StringIO())]
        handler.setFormatter(formatter)
        log.debug("using %s", SECRET)
        log.info({"event": SECRET})
        log_chained_error(log)
        output = stream.getvalue()
        assert f"cannot sign with {MASK}" in output and f"using {MASK}" in output
        assert "4711" not in output


def test_record_with_wrong_arguments_does_not_raise(log):
    log.addHandler(logging.NullHandler())
    log.warning("%d", "text")
    assert log.makeRecord("shop", logging.INFO, "", 1, "%d", ("text",), None).args == ("text",)


def test_mail_to_admins_is_masked(log, settings, mailoutbox):
    settings.ADMINS = ["admin@example.test"]
    settings.BROKER_URL = "redis://:broker-4711@localhost/0"
    log.addHandler(AdminEmailHandler(include_html=True))
    log_chained_error(log)
    (mail,) = mailoutbox
    assert "ValueError" in mail.body and f"api_key={MASK}" in mail.body
    for part in (mail.subject, mail.body, mail.alternatives[0].content):
        assert not [secret for secret in ("s3cret", URL_SECRET, "broker-4711") if secret in part]


def test_tasks_own_spans_are_masked(settings, monkeypatch):
    settings.SECRET_KEY = SECRET
    exporter, installed = InMemorySpanExporter(), []
    monkeypatch.setattr(providers, "_load_exporters", lambda signal: [exporter])
    monkeypatch.setattr(providers.trace, "get_tracer_provider", providers.trace.ProxyTracerProvider)
    monkeypatch.setattr(providers.trace, "set_tracer_provider", installed.append)
    providers._set_up_traces()
    tracer = installed[0].get_tracer("shop")
    attributes = {"url.full": f"https://api.test/?api_key={URL_SECRET}", "retries": 2}
    with pytest.raises(ValueError), tracer.start_as_current_span("call", attributes=attributes):
        raise ValueError(SECRET)
    installed[0].shutdown()
    (span,) = exporter.get_finished_spans()
    assert dict(span.attributes) == {"url.full": f"https://api.test/?api_key={MASK}", "retries": 2}
    assert span.status.description == f"ValueError: {MASK}" and "s3cret" not in span.to_json()
