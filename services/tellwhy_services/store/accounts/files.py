"""A file of accounts: CSV as spreadsheets save it, or JSON lines.

No message quotes a cell, because a column that has slipped may put a key in any of them.
"""

import csv
import difflib
import io
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, BinaryIO, cast
from unicodedata import category

from tellwhy_services.errors import InputError
from tellwhy_services.store.accounts.changes import Changes, read_rate_limit
from tellwhy_services.store.accounts.model import Status

MAX_FILE_BYTES = 128 << 20
FIELDS = tuple(Changes.__annotations__)
_MAX_LINES_ABOVE_HEADER = 20
_DELIMITERS = ",;\t|"
_NUMBER = r"(?:\d+|[1-9]\d{{0,2}}(?:[{group}]\d{{3}})+)(?:[{mark}]\d+)?(?:[Ee][+-]?\d+)?"
_CLEARED_BY_NULL = ("rate_limit", "limit_usd", "connection", "upstream_key")
# `accounts list --json` has these too, and they cannot be set.
_DERIVED = ("has_key", "keys", "has_upstream_key", "created_at")
# A column with one of these words may be meant as the field, and so cannot just be passed over.
_WORDS_OF_FIELD = {
    "id": {"id", "uuid"},
    "key": {"key", "apikey", "token", "secret", "hash", "sha256"},
    "status": {"status", "state", "blocked", "disabled", "active"},
    "rate_limit": {"rate", "rpm"},
    "limit_usd": {"limit", "budget", "usd"},
    "upstream_key": {"upstream"},
    "allow_shared_keys": {"shared"},
}
_BOOLEANS = dict.fromkeys(("true", "yes", "t", "y", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "no", "f", "n", "0"), False)


@dataclass
class AccountFile:
    """`rows` and `problems` go by line. `ignored` names the columns that are no account's field."""

    rows: dict[int, Changes] = field(default_factory=dict)
    problems: dict[int, str] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)


def read_accounts(file: BinaryIO) -> AccountFile:
    """Raises `InputError` if the file as a whole cannot be read."""
    text = _decoded(file.read(MAX_FILE_BYTES + 1))
    if re.match(r"\s*\[\s*[{\]]", text):
        raise InputError("It is one JSON list. Put each account on a line: jq -c '.[]' FILE")
    found = AccountFile()
    columns: dict[str, None] = {}
    if re.match(r"\s*(\{|$)", text):
        records, commas_group = _json_records(text, found.problems), False
    else:
        header_line, delimiter = _find_header(text)
        records = _csv_records(text, header_line, delimiter, found.problems)
        # Where commas part the cells, they cannot also be the decimal mark.
        commas_group = delimiter == ","
    for line, record in records:
        columns |= dict.fromkeys(record)
        try:
            found.rows[line] = _changes(record, commas_group)
        except InputError as error:
            found.problems[line] = str(error)
    found.ignored = _ignorable(list(columns))
    if not found.rows and not found.problems:
        raise InputError("It holds no accounts.")
    return found


def _decoded(data: bytes) -> str:
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"It is over {MAX_FILE_BYTES >> 20} MiB. Split it.")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError('It is a workbook or an archive. Save the sheet as "CSV UTF-8".')
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f'Line {line} is not UTF-8. Save the file as "CSV UTF-8".') from None


def _json_records(text: str, problems: dict[int, str]) -> Iterator[tuple[int, dict[str, Any]]]:
    for line, content in enumerate(io.StringIO(text, newline=None), start=1):
        if content.strip():
            try:
                record = json.loads(content, object_pairs_hook=_without_repeats)
            except InputError as error:
                problems[line] = str(error)
            except (ValueError, RecursionError):
                problems[line] = "It is not JSON. Write each account as one object on one line."
            else:
                if isinstance(record, dict):
                    yield line, record
                else:
                    problems[line] = "It is not a JSON object."


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    names = [_normalized(name) for name, _ in pairs]
    _check_no_repeats(names)
    return dict(zip(names, (value for _, value in pairs), strict=True))


def _check_no_repeats(names: list[str]) -> None:
    if repeated := [name for name in FIELDS if names.count(name) > 1]:
        raise InputError(f"{repeated[0]} is given twice. Keep one.")


def _find_header(text: str) -> tuple[int, str]:
    """The header's line and its delimiter. A title may stand above it."""
    lines = islice(io.StringIO(text, newline=None), _MAX_LINES_ABOVE_HEADER)
    for line, content in enumerate(lines, start=1):
        for delimiter in sorted(_DELIMITERS, key=content.count, reverse=True):
            if "name" in map(_normalized, content.split(delimiter)):
                return line, delimiter
    raise InputError(
        "It begins neither with a JSON object nor with a header that has a name column. "
        f"The columns are: {', '.join(FIELDS)}."
    )


def _csv_records(
    text: str, header_line: int, delimiter: str, problems: dict[int, str]
) -> Iterator[tuple[int, dict[str, Any]]]:
    lines = islice(io.StringIO(text, newline=None), header_line - 1, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = header_line
    try:
        header = list(map(_normalized, titles := next(reader)))
        _check_no_repeats(header)
        line = header_line + reader.line_num
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                problems[line] = (
                    f"It has more cells than the header. Put a value that holds {delimiter!r} "
                    "in double quotes."
                )
            elif any(map(str.strip, cells)) and cells != titles:
                yield (
                    line,
                    {
                        name: _unguarded(name, cell)
                        for name, cell in zip(header, cells, strict=False)
                    },
                )
            line = header_line + reader.line_num
    except csv.Error:
        problems[line] = "A double quote is not closed, or text follows it. Reading stopped here."


def _unguarded(column: str, cell: str) -> str:
    """Without what makes a spreadsheet keep a cell as text: `="007"`, or `'007`."""
    text = cell.strip()
    if formula := re.fullmatch(r'="((?:[^"]|"")*)"', text):
        return formula[1].replace('""', '"')
    # A name can begin with an apostrophe, as 't Hooft does. A guard stands before no letter.
    is_part_of_name = column in ("name", "key_name") and text[1:2].isalpha()
    return text if is_part_of_name else text.removeprefix("'")


def _normalized(word: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", word.lower())).replace("sha_256", "sha256")


def _ignorable(columns: list[str]) -> list[str]:
    unknown = [name for name in columns if name and name not in (*FIELDS, *_DERIVED)]
    present = {*columns, "key", "key_sha256"} if {"key", "key_sha256"} & {*columns} else {*columns}
    absent = [name for name in FIELDS if name not in (*present, "key_name")]
    # Only a column's name may be shown, and a header that is out of place may hold anything.
    shown = [
        name if re.fullmatch(r"[a-z_]{1,30}\d{0,3}", name) else "(unnamed)" for name in unknown
    ]
    for column, name in zip(unknown, shown, strict=True):
        words = set(column.split("_"))
        meant = difflib.get_close_matches(column, absent, 1, 0.75) or [
            one for one in absent if words & _WORDS_OF_FIELD.get(one, set())
        ]
        if meant:
            raise InputError(
                f"An account has no {name}. If that column is its {meant[0]}, call it so; if not, "
                f"remove it. The columns are: {', '.join(FIELDS)}."
            )
    return shown


def _changes(record: Mapping[str, Any], commas_group: bool) -> Changes:
    values: dict[str, Any] = {}
    for name in FIELDS:
        value = record.get(name, "")
        if value is None:
            values |= {name: None} if name in _CLEARED_BY_NULL else {}
        elif isinstance(value, bool) and name == "allow_shared_keys":
            values[name] = value
        elif isinstance(value, bool) or not isinstance(value, str | int | float):
            raise InputError(f"{name} must be a text or a number.")
        elif name == "limit_usd" and isinstance(value, float):
            values[name] = value
        elif text := str(value).strip():
            values[name] = _parsed(name, text, commas_group)
    if "name" not in values:
        raise InputError("It has no name.")
    return cast(Changes, values)


def _parsed(name: str, text: str, commas_group: bool) -> object:
    match name:
        case "name" | "key_name":
            # Pasted names bring invisible format characters, which nobody could type in a search.
            visible = (
                text if text.isprintable() else "".join(c for c in text if category(c) != "Cf")
            )
            return " ".join(visible.split())
        case "id" if re.fullmatch(r"[0-9](?:[.,][0-9]+)?[Ee]\+[0-9]+", text):
            raise InputError("A spreadsheet has rounded the id. Format that column as text.")
        case "status":
            return _status(text)
        case "limit_usd":
            return _dollars(text, commas_group)
        case "rate_limit":
            return read_rate_limit(text)
        case "allow_shared_keys":
            if text.lower() not in _BOOLEANS:
                raise InputError("allow_shared_keys is true or false.")
            return _BOOLEANS[text.lower()]
    return text


def _status(text: str) -> Status:
    try:
        # Stripe spells it with one l.
        return Status(_normalized(text).replace("canceled", "cancelled"))
    except ValueError:
        raise InputError(f"status is one of: {', '.join(Status)}.") from None


def _dollars(text: str, commas_group: bool) -> float:
    number = re.sub(r"\s|'|USD|US\$|\$", "", text)
    readings = [
        float(number.replace(group, "").replace(mark, "."))
        for group, mark in ((",", "."), (".", ","))
        if re.fullmatch(_NUMBER.format(group=group, mark=mark), number)
    ]
    if not readings:
        raise InputError("limit_usd is an amount of dollars, like 30 or 2.50.")
    if len(set(readings)) > 1 and not commas_group:
        raise InputError(
            "limit_usd could be read with a decimal mark or with a thousands mark. "
            "Write it like 1234 or 1.23."
        )
    return readings[0]
