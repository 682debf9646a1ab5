"""The last resort: the status, and codes that say no more than a status does."""

from tellwhy._diagnosis.rule import Rule
from tellwhy._errors.reasons import Reason

RULES = (
    Rule("status-402", Reason.QUOTA_SPENT, statuses=[402]),
    Rule("status-401", Reason.BAD_KEY, statuses=[401]),
    Rule("status-403", Reason.FORBIDDEN, statuses=[403]),
    Rule("status-429", Reason.THROTTLED, statuses=[429]),
    Rule("status-413", Reason.TOO_LARGE, statuses=[413]),
    Rule("status-404", Reason.UNKNOWN_ROUTE, statuses=[404]),
    # With these, an error inside a 200 or a stream reads as it would have with its own status.
    Rule("class-rate", Reason.THROTTLED, codes=["RESOURCE_EXHAUSTED", "1302", "1303"]),
    Rule(
        "class-credential",
        Reason.BAD_KEY,
        statuses=[200, 500],
        codes=["authentication_error", "authentication", "UNAUTHENTICATED", "1004", "2049"],
    ),
    Rule(
        "class-permission",
        Reason.FORBIDDEN,
        codes=["permission_error", "PERMISSION_DENIED", "AccessDeniedException"],
    ),
    Rule("status-400", Reason.BAD_REQUEST, statuses=[400, 422]),
    Rule(
        "class-request",
        Reason.BAD_REQUEST,
        statuses=[200, 405, 409, 412, 415, 500],
        codes=[
            *("invalid_request_error", "invalid_request", "INVALID_ARGUMENT", "BadRequestError"),
            *("ValidationException", "not_found_error", "bad_request", "unprocessable"),
        ],
    ),
    Rule("status-timeout", Reason.TIMEOUT, statuses=[408, 504, 522, 524]),
    Rule("status-529", Reason.OVERLOADED, statuses=[529]),
    Rule("status-redirect", Reason.UNUSABLE_RESPONSE, statuses=range(300, 400)),
    Rule("unrecognised", Reason.SERVER_ERROR),
)
