"""Any sink, from its settings. Clients are imported only for the sinks that use them."""

import re
from pathlib import Path

from pydantic import ValidationError
from yarl import URL

from tellwhy import register_secret
from tellwhy_services.delivery.http import Endpoint
from tellwhy_services.delivery.jsonl import JsonlSink
from tellwhy_services.delivery.notices import Notices
from tellwhy_services.delivery.pagerduty import EVENTS_API, PagerDutySink
from tellwhy_services.delivery.sink import Sink
from tellwhy_services.delivery.slack import SlackSink
from tellwhy_services.delivery.webhook import WebhookSink, signing_keys
from tellwhy_services.errors import SetupError, missing_extra
from tellwhy_services.keys import key_from_env, value_from_env
from tellwhy_services.settings import Settings
from tellwhy_services.settings.analytics import SinkSection, check_sink_url

# Any long segment of a URL's path or query may be its credential.
_TOKEN = re.compile(r"(?=[^/]*[0-9A-Z])[^/]{16,}")


def open_sink(settings: Settings, section: SinkSection) -> Sink:
    """Contacts nothing. Raises `SetupError`."""
    notices = Notices(settings.inspector, section.wanted_events)
    secret_env = section.secret_env or ""
    try:
        match section.type:
            case "jsonl":
                return JsonlSink(settings.resolve(section.path or Path()))
            case "webhook":
                keys = signing_keys(secret_env)
                return WebhookSink(Endpoint(_url(section)), keys, section.concurrency)
            case "slack":
                return SlackSink(Endpoint(_url(section)), notices)
            case "pagerduty":
                endpoint = Endpoint(_url(section, EVENTS_API))
                return PagerDutySink(endpoint, key_from_env(secret_env), notices)
            case "posthog":
                return _open_posthog(_url(section), secret_env)
            case "apprise":
                return _open_apprise(section.url_env or "", notices)
    except SetupError as error:
        raise SetupError(f"The sink {section.id}: {error}") from None


def _open_posthog(host: str, variable: str) -> Sink:
    token = key_from_env(variable)
    if token.startswith("phx_"):
        raise SetupError(f"{variable} holds a personal key. Use the project's token, phc_...")
    try:
        from tellwhy_services.delivery.posthog import PostHogSink
    except ImportError:
        raise missing_extra("PostHog", "posthog") from None
    return PostHogSink(host, token)


def _open_apprise(variable: str, notices: Notices) -> Sink:
    try:
        from tellwhy_services.delivery.apprise import AppriseSink
    except ImportError:
        raise missing_extra("Apprise", "apprise") from None
    url = value_from_env(variable)
    for secret in (url, *filter(_TOKEN.fullmatch, re.split(r"[/:@?&=]", url))):
        register_secret(secret)
    return AppriseSink(url, variable, notices)


def _url(section: SinkSection, default: str | None = None) -> str:
    url = value_from_env(section.url_env) if section.url_env else section.url or default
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
