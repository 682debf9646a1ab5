"""Reads a text as the concepts of the vocabulary, and finds patterns of them.

"Saldo insuficiente", "余额不足" and `wallet_depleted` are all `MONEY` beside `SPENT`, so one row
of a table covers wordings that nobody has reported yet.
"""

import re
from collections.abc import Collection, Iterator
from functools import cache, lru_cache
from typing import NamedTuple

from tellwhy._diagnosis import vocabulary
from tellwhy._errors.codes import Scope
from tellwhy._errors.reasons import Reason

# Keeps matching linear when a text says one thing a thousand times.
_MAX_MENTIONS = 12
_MIN_STEM = 4
_MAX_ENDING = 9
# How many words apart two concepts may stand. The end of a sentence counts as 1,000.
_SENTENCE = 1000
_REACH = {"+": 1, " ": 5, "~": _SENTENCE / 2, "&": float("inf")}
# Not in the vocabulary: a quoted name, a path into the request, and what the fields show.
_DERIVED = ("NAME", "PATH", "PARAM_FIELD", "SHORT_WAIT", "LONG_WAIT")
_STOP_WORDS = frozenset(vocabulary.STOP_WORDS.split())
_STEMS = frozenset(re.findall(r"(\w+)\*", " ".join(vocabulary.CONCEPTS.values())))
_IDEOGRAPHS = r"\u2e80-\u2fff\u3040-\ud7ff"
_TOKEN = re.compile(
    # Most tokens are plain words, so those are tried first.
    r"(?P<word>[A-Z]?[a-z]++(?=[ ,]))"
    r"|(?P<link>https?://[^\s\"']++)"
    r"|(?P<PATH>['\"`]?\b(?:messages|input|tools|contents|system|body)(?:\.\w|\[\d)[\w.\[\]]*+['\"`]?)"
    r"|(?P<NAME>(?<!\w)(?<!['\"]: )(?<!['\"]:)['\"`][!#-&(-_a-~]{1,200}+['\"`])"
    # A model's name or an id.
    r"|(?P<id>(?<![\w.-])(?!models/)(?=[A-Za-z][A-Za-z./-]{0,60}+\d)[A-Za-z0-9./:@-]*[A-Za-z0-9])"
    rf"|(?P<ideograph>[{_IDEOGRAPHS}])"
    r"|(?P<end>[.!?;](?!\w)|[|{}\u3002\uff1b\uff01]|\",)"
    rf"|(?P<part>[A-Z]++(?![^\W\dA-Z_{_IDEOGRAPHS}])|[A-Z]+(?=[A-Z][a-z])"
    rf"|[^\W\d_{_IDEOGRAPHS}][^\W\dA-Z_{_IDEOGRAPHS}]*+(?:['\u2019][a-z]{{1,2}}\b)?|\d++(?:[.,]\d++)*+|/)"
)


class Mention(NamedTuple):
    """`first` and `last` count words. `start` and `end` count characters."""

    first: float
    last: float
    start: int
    end: int


Mentions = dict[str, list[Mention]]
_Pattern = list[tuple[float, frozenset[str]]]
_Terms = dict[str, list[tuple[list[str], list[str]]]]


class Meaning:
    """Gives `reason` to an error with one of `statuses` that fits a pattern, and none in `unless`.

    `meanings` says how patterns are written.
    """

    def __init__(
        self,
        name: str,
        reason: Reason,
        patterns: str,
        scope: Scope | None = None,
        *,
        statuses: Collection[int] = (),
        unless: str = "",
    ) -> None:
        self.name, self.reason, self.scope, self.statuses = name, reason, scope, statuses
        self._patterns, self._unless = _parse(patterns), _parse(unless)
        self.subjects = frozenset().union(*(pattern[0][1] for pattern in self._patterns))

    def spans(self, status: int, mentions: Mentions) -> Iterator[tuple[int, int]]:
        """Each stretch of the text by which the meaning applies."""
        if self.statuses and status not in self.statuses:
            return
        for span in _find(self._patterns, mentions):
            if next(_find(self._unless, mentions), None):
                return
            yield span


def read_concepts(text: str) -> Mentions:
    terms = _terms()
    mentions: Mentions = {}
    words: list[tuple[str, float, int, int]] = []
    position = 0.0
    for token in _TOKEN.finditer(text):
        kind = token.lastgroup
        if kind == "end":
            position += _SENTENCE
            words.append((".", position, 0, 0))
        elif kind in ("NAME", "PATH"):
            # A name followed by a colon is a key in an error that a relay has quoted.
            is_parameter = _is_parameter(token[0]) and not text.startswith(":", token.end())
            for concept in (kind, "PARAMETER") if is_parameter else (kind,):
                mentions.setdefault(concept, []).append(Mention(position, position, *token.span()))
        elif kind not in ("link", "id") and (word := _canonical(token[0][:40])):
            position += 0.5 if kind == "ideograph" else 1
            words.append((word, position, *token.span()))
    used = 0
    spelled = [word[0] for word in words]
    for at, word in enumerate(spelled):
        if at < used:
            continue
        for term, concepts in terms.get(word, ()):
            if spelled[at : at + len(term)] == term:
                used = at + len(term)
                first, last = words[at], words[used - 1]
                for concept in concepts:
                    mention = Mention(first[1], last[1], first[2], last[3])
                    mentions.setdefault(concept, []).append(mention)
                break
    return {concept: found[:_MAX_MENTIONS] for concept, found in mentions.items()}


def unfamiliar_words(text: str, names: Collection[str]) -> Iterator[tuple[int, int]]:
    """Where the text has a word or a number that is neither usual in errors nor one of `names`."""
    for name in sorted(filter(text.__contains__, names), key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", " " * len(name), text)
    pattern, familiar = _familiar()
    for word in pattern.finditer(text):
        if word[1] and (word[1][0].isdigit() or _spelling(word[1]) not in familiar):
            yield word.span()


@cache
def _familiar() -> tuple[re.Pattern[str], frozenset[str]]:
    listed = " ".join([*vocabulary.CONCEPTS.values(), vocabulary.STOP_WORDS, vocabulary.FILLERS])
    # Ideographs match only as whole terms, because a single one could be part of a name.
    terms = sorted(set(re.findall(f"[{_IDEOGRAPHS}]+", listed)), key=len, reverse=True)
    word = rf"[{_IDEOGRAPHS}]|[^\W_{_IDEOGRAPHS}]++(?:['\u2019][a-z]{{1,2}}\b)?"
    spelled = frozenset(map(_spelling, re.findall(rf"[^\W{_IDEOGRAPHS}]+", listed)))
    return re.compile(f"{'|'.join(terms)}|({word})"), spelled


def _spelling(word: str) -> str:
    """As `_canonical`, but a long word is not cut to its stem: the rest could be prompt text."""
    known = _canonical(word[:40])
    return known if len(word) - len(known) <= _MAX_ENDING else word


def _is_parameter(quoted: str) -> bool:
    words = [_canonical(word[:40]) for word in quoted[1:-1].split("_", 4)]
    known = _terms().get(words[0], ())
    return any(term == words and "PARAMETER" in concepts for term, concepts in known)


def _parse(patterns: str) -> list[_Pattern]:
    parsed = [
        [
            (_REACH[link], frozenset(names.split("|")))
            for link, names in re.findall(r"([+ ~&])([\w|]+)", f"&{pattern.strip()}")
        ]
        for pattern in patterns.split(",")
        if pattern
    ]
    if unknown := set(re.findall(r"\w+", patterns)).difference(vocabulary.CONCEPTS, _DERIVED):
        raise ValueError(f"The vocabulary has no concept {min(unknown)}.")
    return parsed


def _find(patterns: list[_Pattern], mentions: Mentions) -> Iterator[tuple[int, int]]:
    """The distance of each part of a pattern is measured from the span of the earlier parts."""
    for pattern in patterns:
        for _, concepts in pattern:
            if concepts.isdisjoint(mentions):
                break
        else:
            (_, subjects), *rest = (
                (reach, sorted(it for name in names for it in mentions.get(name, ())))
                for reach, names in pattern
            )
            for subject in subjects:
                if span := _extend(subject, rest):
                    yield span


def _extend(subject: Mention, rest: list[tuple[float, list[Mention]]]) -> tuple[int, int] | None:
    first, last, start, end = subject
    for reach, candidates in rest:
        gaps = ((max(it.first - last, first - it.last), it) for it in candidates if it != subject)
        gap, nearest = min(gaps, default=(None, subject))
        if gap is None or gap > reach:
            return None
        if gap < _SENTENCE / 2:
            first, last = min(first, nearest.first), max(last, nearest.last)
            start, end = min(start, nearest.start), max(end, nearest.end)
    return start, end


@cache
def _terms() -> _Terms:
    """Each term with its concepts, by its first word, the longest first."""
    concepts_of: dict[tuple[str, ...], list[str]] = {}
    for concept, listed in vocabulary.CONCEPTS.items():
        for term in listed.split(","):
            words = map(_canonical, re.findall(rf"[{_IDEOGRAPHS}]|[^\s*{_IDEOGRAPHS}]+", term))
            concepts_of.setdefault(tuple(words), []).append(concept)
    terms: _Terms = {}
    for spelled in sorted(concepts_of, key=len, reverse=True):
        terms.setdefault(spelled[0], []).append(([*spelled], concepts_of[spelled]))
    return terms


@lru_cache(maxsize=8192)
def _canonical(word: str) -> str:
    """The one spelling of a word that the vocabulary and a text share. Empty for a stop word."""
    word, _, contracted = word.lower().replace("\u2019", "'").partition("'")
    if contracted == "t":
        return "not"
    if word in _STOP_WORDS:
        return ""
    for length in range(len(word), _MIN_STEM - 1, -1):
        if word[:length] in _STEMS:
            return word[:length]
    if len(word) > 3 and word not in vocabulary.KEPT_PLURALS:
        word = word.removesuffix("s")
    return vocabulary.SYNONYMS.get(word, word)
