"""TW007: a link in an error response that is not approved."""

import re
from collections.abc import Iterator

from tellwhy_lint.facts.constants import UNKNOWN, texts_in
from tellwhy_lint.facts.responses import reports_failure, responses
from tellwhy_lint.facts.source import Source
from tellwhy_lint.rules.rule import ConstantUse, Rule
from tellwhy_lint.settings import Settings

_START = r"(?:https?://(?:[\w-]+\.\w|localhost)|mailto:\w)"
_LINK = re.compile(rf"""{_START}[^\s"'`<>()\[\]{{}}\\{UNKNOWN}]*""", re.I)


def check(source: Source) -> Iterator[ConstantUse]:
    for response in source.facts(responses):
        uses = [
            ConstantUse(response.node, text, after)
            for text, after in texts_in(source, response.bodies)
            if not isinstance(text, str) or _LINK.search(text)
        ]
        if uses and reports_failure(source, response):
            yield from uses


def check_constant(constant: int | str, settings: Settings) -> str | None:
    approved = {_page(link) for link in settings.approved_links or ()}
    for link in _LINK.findall(str(constant)):
        if (page := _page(link)) not in approved:
            return f"This error response links to {page}, which is not in `approved_links`."
    return None


def _page(link: str) -> str:
    """A query or fragment stays on the page; a full stop belongs to the sentence."""
    return re.split("[?#]", link)[0].rstrip(".,;:!/")


RULE = Rule(
    code="TW007",
    name="unapproved-link",
    summary="A link in an error response that is not in `approved_links`.",
    why="A stuck customer follows that link, and nothing notices when it is wrong or has moved.",
    instead="Use an approved link, or add this one to `approved_links`.",
    bad="""\
# with approved_links = ["https://acme.example/dashboard"]
raise tellwhy.Failure("key_invalid", "Key refused.", url="https://vendor.example/keys")
""",
    good="""\
raise tellwhy.Failure("key_invalid", "Key refused.", url="https://acme.example/dashboard")
""",
    check=check,
    check_constant=check_constant,
    is_default=False,
)
