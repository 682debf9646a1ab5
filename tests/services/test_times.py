import pytest

from tellwhy_services.queries.formatting import date_and_time
from tellwhy_services.times import from_iso, iso, parse_range

NOW = from_iso("2026-12-26T10:15:00Z")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (date_and_time(NOW - 900), "26T10:00"),
        (iso(NOW - 900), "26T10:00"),
        ("26 December 2026 at 10:00 UTC", "26T10:00"),
        ("2026-12-26 11:00 +01:00", "26T10:00"),
        (" 2026-12-26  9:05 utc", "26T09:05"),
        ("2026-12-25", "25T00:00"),
        ("10:00", "26T10:00"),
        ("9:05:00.000 UTC", "26T09:05"),
        ("23:30", "25T23:30"),
        ("2 hours ago", "26T08:15"),
        ("today", "26T00:00"),
        ("Yesterday at 9:30", "25T09:30"),
        ("25 December 2026", "25T00:00"),
        ("now", "26T10:15"),
    ],
)
def test_a_time_is_read_as_we_print_it_and_as_people_type_it(typed, meant):
    assert parse_range(typed, None, NOW) == (from_iso(f"2026-12-{meant}"), None)


@pytest.mark.parametrize("typed", ["10", "25:00", "12/11/2026", "0001-01-01", "10:00 PST", " "])
def test_what_is_no_time_or_could_be_two_is_refused_with_examples(typed):
    with pytest.raises(ValueError, match="10:00 or"):
        parse_range(typed, None, NOW)


@pytest.mark.parametrize(
    ("since", "until", "start", "end"),
    [
        ("10:00", "10:30", "26T10:00", "26T10:30"),
        ("23:30", "00:30", "25T23:30", "26T00:30"),
        ("2026-12-24 10:00", "10:15", "24T10:00", "24T10:15"),
        ("2026-12-20 23:30", "0:30", "20T23:30", "21T00:30"),
        ("7d", "10:00", "19T10:15", "26T10:00"),
        ("yesterday", "yesterday", "25T00:00", "26T00:00"),
        ("yesterday", "today", "25T00:00", "27T00:00"),
        ("today", "9:00", "26T00:00", "26T09:00"),
        ("2026-12-24", "2026-12-24", "24T00:00", "25T00:00"),
        ("2026-12-24", "2026-12-25T00:00Z", "24T00:00", "25T00:00"),
    ],
)
def test_a_range_is_what_a_person_means(since, until, start, end):
    assert parse_range(since, until, NOW) == (
        from_iso(f"2026-12-{start}"),
        from_iso(f"2026-12-{end}"),
    )
