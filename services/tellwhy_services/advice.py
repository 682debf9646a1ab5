"""The operator's next step for each way in which a request or a connection can fail."""

_CERTIFICATE = (
    "Check the upstream's certificate: its dates, its host name and who signed it. "
    "To trust a private authority, set SSL_CERT_FILE."
)
_BY_TRANSPORT_CODE = {
    "ECONNREFUSED": "Check the port in base_url, and that the server is running.",
    "ENOTFOUND": "Check the host name in base_url: it does not resolve.",
    "EAI_AGAIN": "Check this machine's DNS resolver, then the host name in base_url.",
    "ETIMEDOUT": (
        "Check the firewall and the route to the host. If it connects but stays silent, check "
        "the server's load and gateway.timeout_s."
    ),
    "EHOSTUNREACH": "Check the address in base_url, the route to it and the firewall.",
    "ENETUNREACH": "Check this machine's network and the firewall.",
    "ECONNRESET": "The connection was cut. Check the server's log, and any proxy's idle timeout.",
    "EPIPE": "The server closed during the upload. Check its limit on request size, and its log.",
    "EPROXY": "Check the proxy in HTTPS_PROXY or HTTP_PROXY, or exempt the host in NO_PROXY.",
    "EMFILE": "The gateway has run out of file descriptors. Raise its limit on open files.",
    "WRONG_VERSION_NUMBER": "The port does not speak TLS. Check the port, or use http://.",
}

_CALLER = "Nothing on your side: the caller must"
_BY_REASON = {
    "no_balance": "Top up the account at the provider.",
    "key_cap": "Raise the key's spending limit at the provider.",
    "daily_cap": "Wait for the daily reset, or raise the quota at the provider.",
    "weekly_cap": "Wait for the weekly reset, or raise the quota at the provider.",
    "quota_spent": "Check the balance and the quotas at the provider.",
    "throttled": "It passes. If it keeps coming, ask for a higher limit or add a connection.",
    "bad_key": "Check the key in the connection's api_key_env, then restart the gateway.",
    "account_blocked": "Ask the provider why the account is suspended.",
    "region_blocked": "Check which regions the provider serves, and where the gateway calls from.",
    "forbidden": "Check the key's permissions at the provider, and any firewall in front of it.",
    "unparseable": f"{_CALLER} send one JSON object.",
    "too_large": f"{_CALLER} send less at once.",
    "context_too_long": f"{_CALLER} shorten the prompt or choose a larger model.",
    "unknown_model": "If the model should exist, check the connections' models and base_url.",
    "content_refused": f"{_CALLER} change the content.",
    "invalid_parameter": f"{_CALLER} correct the parameter.",
    "unknown_route": "Check the caller's base URL. If the upstream said so, check base_url.",
    "bad_request": "Read the detail. If every request gets this, check base_url.",
    "overloaded": "Check the provider's status page. A second connection would take over.",
    "timeout": "Check the provider's status page and gateway.timeout_s.",
    "unreachable": "Check base_url and the network between the gateway and the upstream.",
    "unusable_response": "Check that base_url is an OpenAI-compatible API, usually ending in /v1.",
    "broken_stream": "Check the upstream's log, and any proxy that buffers or times out streams.",
    "server_error": "Check the provider's status page, and quote its request id to its support.",
    "missing_key": f"{_CALLER} send its key as `Authorization: Bearer ...`.",
    "unknown_key": "The key is mistyped, rotated or removed. `tellwhy accounts rotate` makes one.",
    "account_rate_limit": "The account is over gateway.rate_limit. Raise it if that is too low.",
    "over_capacity": "The gateway is full. Raise gateway.max_requests, or add workers or replicas.",
    "store_unavailable": "Check the database. `tellwhy doctor` tries it.",
    "unreadable_upstream_key": "Restore TELLWHY_SECRET_KEY, or set the upstream key again.",
    "unknown_connection": "Put the account's connection back in the config, or give it another.",
    "slow_client": f"{_CALLER} send its request within gateway.client_timeout_s.",
    "shutdown": "The gateway stopped before this request ended. Raise gateway.grace_s.",
    "crash": "This is a fault in tellwhy. The gateway's log line has the traceback.",
}
_SUBSCRIPTION = "Once the customer has paid: `tellwhy accounts set ACCOUNT --status active`."
_FOR_OWN_KEY = {
    "key_cap": "To give the account more, raise its key's limit at the provider. It works at once.",
    "bad_key": "Replace the account's upstream key: `tellwhy accounts set --upstream-key-env`.",
}


def what_to_check(
    reason: str | None, transport_code: str | None = None, *, own_key: bool = False
) -> str | None:
    if transport_code in _BY_TRANSPORT_CODE:
        return _BY_TRANSPORT_CODE[transport_code]
    if transport_code and ("CERT" in transport_code or "SIGNATURE" in transport_code):
        return _CERTIFICATE
    if reason and reason.startswith("subscription_"):
        return _SUBSCRIPTION
    return (_FOR_OWN_KEY.get(reason or "") if own_key else None) or _BY_REASON.get(reason or "")
