import io

import pytest

from tellwhy_services.errors import InputError
from tellwhy_services.store.accounts.files import read_accounts

KEY = "sk-fake-0123456789abcdefghij"
ZOE = {
    "id": "007",
    "name": "Müller, Zoë",
    "key": KEY,
    "status": "past_due",
    "rate_limit": (60, 60),
    "limit_usd": 1250.5,
}
HEADER = "id,name,key,status,rate_limit,limit_usd"
CLEAN = f'{HEADER}\n007,"Müller, Zoë",{KEY},past_due,60/minute,1250.5\n'


def read(content):
    return read_accounts(io.BytesIO(content.encode() if isinstance(content, str) else content))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        f"Customers, March\n\n{CLEAN},,,,,\n{HEADER}\n",
        f'{HEADER},,Notes\n007, "Müller, Zoë",{KEY} ,Past due,60 per minute,"$1,250.50",,"a\nb"',
        f"sep=;\nID;Name;Key;Status;Rate limit;Limit (USD)\n"
        f"007;\u200eMüller,\xa0Zoë;{KEY};PAST_DUE;60/1m;1.250,50",
        f"{HEADER.replace(',', chr(9))}\n"
        f"007\tMüller, Zoë\t{KEY}\tpast_due\t60/minute\t1.2505E+03".encode("utf-16"),
        f'\n{{"id": "007", "name": "Müller, Zoë", "key": "{KEY}", "key_sha256": null, '
        '"status": "past_due", "rate_limit": "60/minute", "limit_usd": 1250.5}\n\n',
        CLEAN.replace("007", "'007").replace(KEY, f"'{KEY}"),
        CLEAN.replace("007", '="007"'),
        CLEAN.replace("007", '"=""007"""'),
        CLEAN.replace("007", '"\t007"'),
    ],
    ids=lambda content: repr(content)[-130:-80],
)
def test_a_file_reads_the_same_however_it_was_saved(content):
    found = read(content)
    assert (list(found.rows.values()), found.problems) == ([ZOE], {})


def test_a_name_keeps_its_own_apostrophe_and_a_flag_is_read_as_people_type_it():
    rows = read("name,Allow shared keys\n't Hooft,TRUE\n'=Sum Ltd,no").rows
    assert [(*row.values(),) for row in rows.values()] == [("'t Hooft", True), ("=Sum Ltd", False)]


def test_an_empty_cell_says_nothing_and_null_removes():
    assert read("name,rate_limit\nAnn,").rows == {2: {"name": "Ann"}}
    assert read('{"id": 42, "name": "Ann", "rate_limit": null, "status": null}').rows == {
        1: {"id": "42", "name": "Ann", "rate_limit": None}
    }


@pytest.mark.parametrize(
    ("content", "line", "told"),
    [
        (f'name,key\n"Two\nlines",a\n\n,{KEY}', 5, "no name"),
        (f"name,key\nAcme, Inc,{KEY}", 2, "more cells than the header"),
        (f'name,key\nAnn,a\n"Bob,{KEY}\nCy,c', 3, "not closed"),
        (f"name,status\nAnn,{KEY}", 2, "status is one of"),
        (f"name,rate_limit\nAnn,{KEY}", 2, "a count and a period"),
        ("name;limit_usd\nAnn;1.250", 2, "decimal mark or with a thousands mark"),
        ("id,name\n1.23457E+11,Ann", 2, "rounded the id"),
        (f'{{"name": "Ann"}}\n{{"key": "{KEY}"', 2, "not JSON"),
        ('{"name": "Ann", "key": ["a"]}', 1, "a text or a number"),
        ('{"name": "Ann", "key": "a", "key": "b"}', 1, "given twice"),
        ('{"name": ' + "[" * 100_000, 1, "not JSON"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_row_is_named_by_its_line_and_not_quoted(content, line, told):
    ((found_line, problem),) = read(content).problems.items()
    assert (found_line, told in problem, KEY in problem) == (line, True, False)


@pytest.mark.parametrize(
    ("content", "told"),
    [
        ("", "no accounts"),
        (f"Ann,{KEY}", "a header that has a name column"),
        (f"name,api key\nAnn,{KEY}", "no api_key. If that column is its key"),
        ("customer_id,name\n1,Ann", "If that column is its id"),
        ("name,stauts\nAnn,cancelled", "If that column is its status"),
        ("name,key,Key\nAnn,a,b", "key is given twice"),
        (CLEAN.encode("cp1252"), "Line 2 is not UTF-8"),
        (b"PK\x03\x04", "workbook"),
        ('[{"name": "Ann"}]', "one JSON list"),
    ],
)
def test_a_file_that_could_be_misread_is_refused(content, told):
    with pytest.raises(InputError, match=told) as raised:
        read(content)
    assert KEY not in str(raised.value)


def test_other_columns_are_named_and_left_out():
    found = read(f"name,key,key_alias,email\nAnn,{KEY},prod,ann@acme.example")
    assert (found.rows, found.ignored) == ({2: {"name": "Ann", "key": KEY}}, ["key_alias", "email"])
