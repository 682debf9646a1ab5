"""What went wrong with an HTTP sink, and the operator's next step."""

from tellwhy import describe_failure, diagnose
from tellwhy._internal import transport_code, what_to_check
from tellwhy_services.delivery.sink import TIMEOUT_S, SinkFault

SKIP = "If it can never take this event, pass over it with `tellwhy sinks skip`."
_CREDENTIALS = "Check that the sink's secret is the one that the receiver knows."
_BY_STATUS = {
    401: _CREDENTIALS,
    403: _CREDENTIALS,
    404: "Check the sink's url.",
    405: "Check the sink's url: it must take POST.",
    410: "Sending has stopped. To go on, run `tellwhy sinks resume`, or restart.",
    429: "It is tried again later. If this lasts, raise the receiver's rate limit.",
}
_BY_CLASS = {
    2: "Check the sink's url: something else answers there.",
    3: "Redirects are not followed. Set the sink's url to the final address.",
    4: f"Check the receiver's log. {SKIP}",
}


def refusal(status: int, body: str, wait_s: float | None = None) -> SinkFault:
    found = diagnose(status, body) if body.strip() else None
    problem = f"It answered {status}: {found.detail}" if found else f"It answered {status}"
    advice = _BY_STATUS.get(status) or _BY_CLASS.get(status // 100, "Check the receiver's log.")
    return SinkFault(problem, advice, wait_s=wait_s, gone=status == 410)


def no_answer(error: BaseException) -> SinkFault:
    code = transport_code(error)
    if code == "ETIMEDOUT":
        problem = f"It did not answer within {TIMEOUT_S} s (ETIMEDOUT)"
        return SinkFault(problem, "Check the firewall, and that the receiver answers at once.")
    advice = what_to_check(None, code) or "Check that an HTTP server answers at base_url."
    problem = describe_failure(error, type(error).__name__, 300)
    return SinkFault(problem, advice.replace("base_url", "the sink's url"))
