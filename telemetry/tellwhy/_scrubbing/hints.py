"""One quick pass that says whether a text is worth the slower patterns."""

import re
from collections import defaultdict
from collections.abc import Iterable

# The characters that telemetry has most of come first. Any other counts as rare.
_COMMON = " eatcdsiornfb0123456789l-.u/hmp_gy"


def lowered(text: str) -> str:
    """In lower case, with every character where it was."""
    return text.lower() if text.isascii() else text.encode("ascii", "replace").lower().decode()


def screen(hints: Iterable[str], followed_by: str = "") -> re.Pattern[str]:
    """A pattern that matches inside each of these lower-case words, up to its end.

    `re` skips quickly to a character that can begin a match, and is slow from there. So each word
    is entered at its rarest character, and what lies before that is checked last.
    """
    rests = defaultdict(list)
    for hint in sorted(set(hints)):
        at = max(range(len(hint) - 1), key=lambda index: _rarity(hint[index]), default=0)
        rests[hint[at]].append(f"{re.escape(hint[at + 1 :])}(?<={re.escape(hint)})")
    branches = (f"{re.escape(first)}(?:{'|'.join(rest)})" for first, rest in rests.items())
    return re.compile(f"(?:{'|'.join(branches)}){followed_by}")


def _rarity(character: str) -> int:
    return _COMMON.index(character) if character in _COMMON else len(_COMMON)
