"""Parse a cell that holds one calendar date. A cell with several readings is an error."""

import re
import unicodedata
from contextlib import suppress
from datetime import date, datetime, timedelta
from functools import cache
from typing import Literal

from babel.dates import get_month_names
from dateutil import parser

from untrain.errors import InputError

DateOrder = Literal["dmy", "mdy", "ymd"]

MONTH_LOCALES = ("en", "de", "de_AT", "fr", "es", "it", "nl", "pt", "sv", "da", "nb", "pl", "tr", "ru")
SPREADSHEET_EPOCH = date(1899, 12, 30)
SERIAL_NUMBER = re.compile(r"[3-6]\d{4}([.,]\d+)?")  # days since SPREADSHEET_EPOCH, from 1982 to 2091
YEAR_FIRST = re.compile(r"\d{4}|\d+\s*[年년]")
CJK_DATE = re.compile(r"(\d+)\s*[年년]\s*(\d+)\s*[月월]\s*(\d+)\s*[日일号]")
DOTTED_DATE = re.compile(r"^(\d+)\. ?(\d+)\. ?(\d+)\.?")
NUMERIC_DATE = re.compile(r"(?<![\d:])(\d{1,4})[-/. ]+(\d\d?)[-/. ]+(\d{1,4})(?![\d:])")
MIN_YEAR = 1980  # an earlier year is a placeholder for a missing date, or of another calendar
# They differ in every field, so that a date with a missing field parses to two values. Both are in leap years.
DEFAULT_DATES = (datetime(2000, 1, 1), datetime(2004, 3, 2))


@cache
def _create_parser() -> parser.parser:
    names = [get_month_names(width, locale=locale) for locale in MONTH_LOCALES for width in ("wide", "abbreviated")]

    class MultilingualInfo(parser.parserinfo):
        JUMP = [*parser.parserinfo.JUMP, "de", "del", "er"]  # noqa: RUF012
        MONTHS = [  # noqa: RUF012
            (*english, *(months[number].rstrip(".") for months in names))
            for number, english in enumerate(parser.parserinfo.MONTHS, 1)
        ]

    return parser.parser(MultilingualInfo())


def _has_order(text: str, parsed: date, order: DateOrder) -> bool:
    """dateutil tries other orders if the given one is impossible, which would hide that `order` is wrong."""
    if not (match := NUMERIC_DATE.search(text)):
        return True
    fields = dict(zip(order, map(int, match.groups()), strict=True))
    return (fields["m"], fields["d"]) == (parsed.month, parsed.day)


def _parse_in_order(text: str, order: DateOrder) -> date | None:
    with suppress(ValueError, OverflowError):
        first, second = (
            _create_parser().parse(text, default, True, dayfirst=order == "dmy", yearfirst=order == "ymd").date()
            for default in DEFAULT_DATES
        )
        return first if first == second and first.year >= MIN_YEAR and _has_order(text, first, order) else None
    return None


def parse_date(cell: str, order: DateOrder | None, location: str) -> date:
    """Return the date in `cell`, as written: a time of day and a time zone are ignored.

    Args:
        order: The order of the fields of a date that does not start with a four-digit year. None accepts such a date
            only if every order gives the same one.
        location: Starts the error message, as in "Row 3 of requests.csv".
    """
    text = unicodedata.normalize("NFKC", cell).strip()
    if SERIAL_NUMBER.fullmatch(text):
        return SPREADSHEET_EPOCH + timedelta(int(text[:5]))
    orders: list[DateOrder] = [order] if order else ["dmy", "mdy", "ymd"]
    if YEAR_FIRST.match(text) and not re.fullmatch(r"\d{6}", text):
        orders = ["ymd"]
    text = DOTTED_DATE.sub(r"\1-\2-\3", CJK_DATE.sub(r"\1-\2-\3", text))
    has_month_name = re.search(r"^\d\d?\W*[^\W\d]{3,}|^[^\W\d]", text) and not NUMERIC_DATE.search(text)
    if order is None and has_month_name:  # the year is last
        orders = ["dmy"]
    dates = sorted(set(filter(None, (_parse_in_order(text, candidate) for candidate in orders))))
    if not dates:
        qualifier = f" in the order {order}" if orders == [order] else ""
        raise InputError(f"{location} has {cell!r}, which is not a complete date{qualifier}. Write it as YYYY-MM-DD.")
    if len(dates) > 1:
        raise InputError(
            f"{location} has the date {cell!r}, which could be {' or '.join(map(str, dates))}. Write it as YYYY-MM-DD, "
            "or give the order of its fields with --date-order or `date_order`: dmy, mdy or ymd."
        )
    return dates[0]
