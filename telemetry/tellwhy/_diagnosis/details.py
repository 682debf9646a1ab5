"""What may be repeated of an error: a line for the operator, and facts and a quote for a caller."""

import re
from functools import partial

from tellwhy._diagnosis.concepts import unfamiliar_words
from tellwhy._diagnosis.error_body import ErrorBody
from tellwhy._diagnosis.relays import providers_message
from tellwhy._diagnosis.request import SentRequest
from tellwhy._errors.reasons import Reason
from tellwhy._scrubbing import MARK, scrub, scrub_emails
from tellwhy._text import one_line

MAX_DETAIL = 500
_MAX_QUOTE = 400

_COUNT = r"(\d[\d,]{0,11}\d|\d)(?!\d)"
_LIMIT = re.compile(
    r"(?:context (?:length|window|size|limit)|max(?:imum)?(?: [a-z-]{1,12}){0,3}?|limit|allowed)"
    rf"(?: is| of| only|:|,| |\(){{1,4}}(?![\d,]{{1,13}} \+){_COUNT}"
    rf"|> {_COUNT}|{_COUNT} maximum",
    re.IGNORECASE | re.ASCII,
)
_NEEDED = re.compile(
    r"(?:requested|resulted in|request has|prompt contains|current length is|too long:|count"
    r"|got|given:|(?:request|input|prompt)(?: length)?(?= \())"
    rf"(?: about| up to|:|~| |\(){{1,4}}{_COUNT}",
    re.IGNORECASE | re.ASCII,
)
_NAMED = re.compile(
    r"""(?:parameter|param|argument|field|property|name|key|value for)s?(?: supplied)?:? \[?"""
    r"""['"`]?([\w.\[\]]{1,80})|['"`]([\w.\[\]]{1,80})['"`]|^([\w.\[\]]{1,80})"""
    r"""|\b([a-z]{1,20}(?:_[a-z]{1,20}){1,3}|thinking|temperature)\b""",
    re.IGNORECASE,
)
_PARAMETER = re.compile(r"[A-Za-z_]\w{0,39}(?:\.\w{1,40}|\[\d{1,6}\]){0,8}", re.ASCII)
# A parameter that is missing cannot be found in the request.
_USUAL_PARAMETERS = frozenset(
    {"model", "messages", "max_tokens", "max_completion_tokens", "temperature", "top_p", "tools"}
    | {"tool_choice", "response_format", "stream_options", "reasoning_effort", "encoding_format"}
    | {"role", "content", "type", "name", "function", "parameters", "parallel_tool_calls"}
    # The Responses API.
    | {"input", "instructions", "max_output_tokens", "previous_response_id", "reasoning", "effort"}
    | {"text", "format", "schema", "summary", "include", "store", "truncation", "call_id"}
    # The Messages API.
    | {"system", "thinking", "budget_tokens", "enabled", "stop_sequences", "top_k", "input_schema"}
    | {"custom", "cache_control", "tool_use_id", "signature", "output_config", "context_management"}
)

# A prompt in a request that an error prints, for when the request itself is not at hand.
_PRINTED_PROMPT = re.compile(
    r"""(["'](?:description|instructions|system|content|text)["']: ?(["']))"""
    r"""(?:(?!\2 ?(?:[}\]]|, ?["'{])).)*+"""
)
# How llama.cpp and Ollama print a completion that they cannot parse.
_PRINTED_COMPLETION = re.compile(r"(parse input at pos \d{1,9}: |parsing tool call: raw=).*")
_LINK = re.compile(
    r"\b(?:[a-z][a-z+]{1,9}://|mailto:|www\.)\S++"
    r"|(?<![\w.-])(?:[a-z0-9-]{1,63}+\.){1,6}"
    r"(?:(?:com|net|org|ai|io|dev|cn|co|ms|app|cloud|internal|local|example)\b(?![.\[]\w)"
    r"|[a-z]{2,20}+(?=/|:\d))\S*+"
    r"|\b\d{1,3}(?:\.\d{1,3}){3}\S*+",
    re.IGNORECASE,
)
_ACCOUNT_ID = re.compile(
    r"\b(?:org|proj|acct|wrkspc|team|user|ak|cus|req)[-_](?=[A-Za-z_-]{0,64}[\dA-Z])[\w-]{4,}+"
    r"|\b(?:org|acct)-[\w-]++|\barn:[\w:/.-]++"
    r"|\b(?:projects|accounts|subscriptions|organizations)/[\w.-]++"
    r"|\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b|\b[0-9a-f]{20,}+\b|\b\d{10,}+\b"
)
_NAMED_ACCOUNT = re.compile(
    r"\b((?:organi[sz]ation|org|account|project|workspace|team|tenant)(?:[ _]id)?[:= ]{1,2})"
    r"""(?:[`'"(<][^`'")>]{1,80}[`'")>]|(?=[\w.-]{0,64}[\d_-])[\w-]++)""",
    re.IGNORECASE,
)
# A name after one of these words is quoted, or has a digit, a hyphen or an underscore.
_DEPLOYMENT = re.compile(
    r"\b((?:deployment|resource|endpoint|instance|cluster|region|location|zone|channel|group"
    r"|profile|model)s?(?:[ _](?:name|id|group))?(?: is| named| called| of)?[:=, /]{1,3})"
    r"""([`'"(<\[][^`'")>\]]{1,120}[`'")>\]]|(?=[\w./]{0,64}[\d_-])[\w./:@-]*\w)"""
    r"""|([`'"][^`'" ]{1,120}[`'"]|\b(?=[\w.]{0,64}[\d_-])[\w.-]{1,120}+)"""
    r"(?= (?:deployment|resource|endpoint|instance|cluster|region|channel)\b)",
    re.IGNORECASE,
)
# A deployment may be named by a plain word, and a fine-tuned model's name holds its owner's.
_PLAIN_DEPLOYMENT = re.compile(r"(?<=\bdeployment )\w++|\bft:[\w.:-]*\w", re.IGNORECASE)
# The forms of AWS and Google (`us-east-1`, `europe-west4`) and of Azure (`eastus2`, `West US`).
_COMPASS = "(?:north|south|east|west|central){1,2}"
_PLACE = (
    "(?:us|uk|uae|europe|asia|india|japan|korea|australia|canada|brazil|france|germany|sweden"
    "|norway|switzerland|poland|italy|spain|southafrica)"
)
_REGION = re.compile(
    rf"\b(?:[a-z]{{2,12}}-(?:gov-)?{_COMPASS}-?\d"
    rf"|(?:{_COMPASS} ?{_PLACE}|{_PLACE} ?{_COMPASS})(?: ?\d)?|cn-[a-z]{{4,12}})\b",
    re.IGNORECASE,
)
_REQUEST_ID = re.compile(
    r"[ (\[]{0,2}\b(?:request|trace)[ _]?id[:=] ?[\w-]++[)\].]?", re.IGNORECASE
)
_SENTENCE_END = re.compile(r"(?<=[.!?]) |(?<=\u3002)")


def detail(error: ErrorBody, sent: SentRequest, status: int | None) -> str:
    """`status N: `, what the upstream said, and then the codes that its words do not repeat.

    Our own words follow `status N, `, so that a reader can tell them from the upstream's.
    """
    text = error.text
    if not text and (status or 0) >= 300:
        # A field that we have no name for may be the only one that says anything.
        text = scrub(next((value for value in error.fields.values() if " " in value), ""))
    words = _without_prompt(scrub_emails(text)[: MAX_DETAIL + 200], error, sent)
    telling = (code for code in error.codes if code not in ("error", str(status)))
    names = [code for code in dict.fromkeys(telling) if code not in words and "://" not in code]
    # Generic types such as `api_error` sort last, so the cut to three drops them first.
    listed = sorted(names, key=lambda code: code.endswith("error"))[:3]
    listed = [MARK if sent.is_echo(code) else code for code in listed]
    tail = f" [{scrub_emails(scrub(', '.join(listed)))[:150]}]" if listed else ""
    if words and not error.is_json:
        tail = ""
    head = f"status {status}: " if status else ""
    if said := f"{one_line(words, MAX_DETAIL - len(head + tail))}{tail}".strip():
        return head + said
    return f"status {status}, with no message" if status else "no message"


def redirect(status: int | None, location: str) -> str:
    """Without the query, which may be a signature."""
    place = scrub_emails(scrub(location[:MAX_DETAIL].partition("?")[0]))
    return f"status {status}, a redirect to {place} that was not followed. Check the base URL"


def quote(error: ErrorBody, sent: SentRequest) -> str | None:
    """The provider's message as a customer may read it."""
    if error.is_page:
        return None
    first, *rest = _SENTENCE_END.split(providers_message(error)[: 2 * _MAX_QUOTE])
    if first.startswith(("{", "[{", "Traceback")):
        return None
    # A later sentence with an address in it only says to go there.
    kept = [first, *(it for it in rest if not _LINK.search(it) and scrub_emails(it) == it)]
    text = _REQUEST_ID.sub("", _LINK.sub("", scrub_emails(" ".join(kept))))
    text = _NAMED_ACCOUNT.sub(rf"\1{MARK}", _ACCOUNT_ID.sub(MARK, text))
    text = _REGION.sub(MARK, _DEPLOYMENT.sub(partial(_unless_sent, sent), text))
    text = _PLAIN_DEPLOYMENT.sub(partial(_unless_familiar, sent), text)
    text = _without_prompt(text, error, sent)
    # A validation error says where in a field of its own.
    name = _own_parameter(error.fields.get("param", ""), sent)
    if (
        name
        and text
        and name.rpartition(".")[2] not in text
        and "invalid_request_error" not in (error.codes)
    ):
        text = f"{name}: {text}"
    is_useful = sum(map(str.isalpha, text.replace(MARK, ""))) > 3
    return one_line(text.rstrip(" :"), _MAX_QUOTE) if is_useful else None


def token_counts(error: ErrorBody) -> dict[str, int]:
    """`tokens` and `limit`, as far as the error gives them."""
    found = {
        "tokens": error.fields.get("nprompttokens") or _first(_NEEDED, error.text),
        "limit": error.fields.get("nctx") or _first(_LIMIT, error.text),
    }
    digits = {name: (count or "").replace(",", "") for name, count in found.items()}
    return {name: int(count) for name, count in digits.items() if count.isdecimal()}


def safe_facts(reason: Reason, error: ErrorBody, sent: SentRequest) -> dict[str, int | str]:
    if reason is Reason.INVALID_PARAMETER:
        named = map("".join, _NAMED.findall(providers_message(error)[:MAX_DETAIL]))
        names = [error.fields.get("param", ""), *named][:8]
        own = next(filter(None, (_own_parameter(name, sent) for name in names)), None)
        return {"parameter": own} if own else {}
    if reason in (Reason.CONTEXT_TOO_LONG, Reason.TOO_LARGE):
        counts = token_counts(error)
        # A limit in bytes would read as tokens, and a count under the limit explains nothing.
        if reason is Reason.CONTEXT_TOO_LONG or "token" in error.text.lower():
            if counts.get("tokens", 0) <= counts.get("limit", 0):
                counts.pop("tokens", None)
            return dict(counts)
    return {}


def _unless_sent(sent: SentRequest, found: re.Match[str]) -> str:
    """Mask a name, unless the caller's own request holds it, as it does their model's."""
    name = (found[2] or found[3]).strip("`'\"(<[)>]")
    return found[0] if sent.has_name(name) else f"{found[1] or ''}{MARK}"


def _unless_familiar(sent: SentRequest, found: re.Match[str]) -> str:
    is_unfamiliar = any(unfamiliar_words(found[0], ())) and not sent.has_name(found[0])
    return MARK if is_unfamiliar else found[0]


def _without_prompt(text: str, error: ErrorBody, sent: SentRequest) -> str:
    for printed in (_PRINTED_PROMPT, _PRINTED_COMPLETION):
        text = printed.sub(lambda found: found[1] + MARK, text)
    counts = token_counts(error).values() if sent.is_cut else ()
    numbers = [spelled for count in counts for spelled in (f"{count}", f"{count:,}")]
    return sent.without_prompt(text, _USUAL_PARAMETERS.union(error.codes, numbers))


def _own_parameter(name: str, sent: SentRequest) -> str | None:
    """The name, if every part of it is the API's or stands in the request."""
    name = name.rstrip(".")
    if not _PARAMETER.fullmatch(name):
        return None
    parts = re.findall(r"[^\W\d]\w*", name)
    return name if all(it in _USUAL_PARAMETERS or sent.has_name(it) for it in parts) else None


def _first(pattern: re.Pattern[str], text: str) -> str | None:
    return next(
        (count for match in pattern.finditer(text) for count in match.groups() if count), None
    )
