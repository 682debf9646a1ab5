"""From a sink's settings to the sink. Secrets are read, checked and registered here."""

import re

from pydantic import ValidationError
from yarl import URL

from tellwhy import register_secret
from tellwhy_services.delivery.jsonl import JsonlSink
from tellwhy_services.delivery.sink import Sink
from tellwhy_services.errors import SetupError, missing_extra
from tellwhy_services.keys import key_from_env, value_from_env
from tellwhy_services.settings import Settings
from tellwhy_services.settings.analytics import SinkSection, check_sink_url

# Any long piece of a path or a query may be what admits the sender.
_TOKEN = re.compile(r"(?=[^/]*[0-9A-Z])[^/]{16,}")


def open_sink(settings: Settings, section: SinkSection) -> Sink:
    """Contacts nothing. Raises `SetupError`."""
    try:
        if section.path:
            return JsonlSink(settings.resolve(section.path))
        return _open_http_sink(section, _url(section))
    except SetupError as error:
        raise SetupError(f"The sink {section.id}: {error}") from None


def _open_http_sink(section: SinkSection, url: str) -> Sink:
    from tellwhy_services.delivery.endpoint import Endpoint
    from tellwhy_services.delivery.slack import SlackSink
    from tellwhy_services.delivery.webhook import WebhookSink, signing_keys

    if not section.secret_env:
        return SlackSink(Endpoint(url))
    if section.type == "posthog":
        return _open_posthog(url, section.secret_env)
    return WebhookSink(Endpoint(url), signing_keys(section.secret_env), section.concurrency)


def _open_posthog(host: str, variable: str) -> Sink:
    token = key_from_env(variable)
    if token.startswith("phx_"):
        raise SetupError(f"{variable} holds a personal key. Use the project's token, phc_...")
    try:
        from tellwhy_services.delivery.posthog import PostHogSink
    except ImportError:
        raise missing_extra("PostHog", "posthog") from None
    return PostHogSink(host, token)


def _url(section: SinkSection) -> str:
    url = value_from_env(section.url_env) if section.url_env else section.url
    try:
        parts = URL(checked := check_sink_url(url))
    except ValidationError as error:
        why = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise SetupError(f"the URL in {section.url_env}: {why}.") from None
    except ValueError:
        raise SetupError("its URL is not valid. Check the host and the port.") from None
    tokens = filter(_TOKEN.fullmatch, (*parts.parts, *parts.query.values()))
    for secret in (parts.password or parts.user or "", *tokens):
        register_secret(secret)
    return checked
