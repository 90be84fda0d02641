"""Match a calendar date in any common order, with numeric months or the month names of Unicode CLDR."""

import calendar
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cache

import regex

from untrain.leakage.matching.normalization import Matcher, fold_text

LOCALES = (
    "en en_GB af ar ar_SY bg bn ca cs da de de_AT el es et fa fi fr he hi hr hu id it lt lv ms nb nl pl pt ro ru sk sl "
    "sr sr_Latn sv sw ta te th tr uk ur"
)
BUDDHIST_ERA_OFFSET = 543

# Ordinal suffixes, prepositions, and the words for day, month and year.
_CONNECTORS = (
    "st|nd|rd|th|er|o|of|the|in|on|year|de|del|di|den|ngay|thang|thg|nam"
    "|року|\u0440|года|году|\u0433\u043e?|من|عام|سنه|พ|ศ|ค|[年月日号년월일]"
)
_CONNECTOR = re.compile(_CONNECTORS)
_GAP = rf"(?:[\s,./'*_-]|{_CONNECTORS}){{0,12}}"
_TOKEN = regex.compile(r"\d+|[\p{L}\p{M}]+")
_TIME_OF_DAY = re.compile(r"[ t]\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?:z|[+-]\d\d:?\d\d)?$")
_COMPACT_DATE = re.compile(r"^((?:19|20)\d\d)(\d\d)(\d\d)$")
_NUMERIC_DATE = re.compile(r"\d{1,4} ?([./-]) ?\d{1,2} ?\1 ?\d{1,4}\.?|\d{4}-\d\d|\d\d?/\d{4}")


@dataclass(frozen=True)
class Date:
    """Either `year` or `day` may be unknown. `year` is as written, with two or four digits."""

    year: str | None
    month: int
    day: int | None


@cache
def _load_month_names() -> dict[str, set[int]]:
    from babel.dates import get_month_names

    months = defaultdict(set)
    for locale in LOCALES.split():
        for context in ("format", "stand-alone"):
            for width in ("wide", "abbreviated"):
                for month, name in get_month_names(width, context, locale).items():
                    folded = regex.sub(r"^d[e'] ?(?<=\W)", "", fold_text(name)).rstrip(".")
                    if len(folded) > 2 and not re.search(r"\d", folded):
                        months[folded].add(month)
    return dict(months)


def _create_date(fields: dict[str, str], month: int) -> Date | None:
    year, day = fields.get("y"), fields.get("d")
    if not 1 <= month <= 12 or (year and len(year) not in ((2, 4) if day else (4,))):
        return None
    if day and (len(day) > 2 or not 1 <= int(day) <= calendar.monthrange(2000, month)[1]):
        return None
    return Date(year, month, int(day) if day else None)


def parse_dates(keyword: str) -> list[Date]:
    """Return each date that the whole of `keyword` can denote. There are two for 03/04/1987."""
    folded = _COMPACT_DATE.sub(r"\1-\2-\3", _TIME_OF_DAY.sub("", fold_text(keyword).strip()))
    tokens = [token for token in _TOKEN.findall(folded) if not _CONNECTOR.fullmatch(token)]
    numbers = [token for token in tokens if token.isdecimal()]
    if not 1 <= len(numbers) <= 3 or not 2 <= len(tokens) <= 4:
        return []
    if name := " ".join(token for token in tokens if not token.isdecimal()):
        orders = {1: ["y", "d"], 2: ["yd" if len(numbers[0]) == 4 else "dy"]}.get(len(numbers), [])
        months = _load_month_names().get(name, set()) if orders else set()
        dates = [_create_date(dict(zip(order, numbers, strict=True)), month) for order in orders for month in months]
        return list(filter(None, dates))
    if re.search("[月월]", folded):
        orders = ["ymd", "ym", "md"]
    elif re.search("th(?:an)?g", folded):
        orders = ["dmy", "my", "dm"]
    elif _NUMERIC_DATE.fullmatch(folded):
        orders = ["ymd", "ym"] if len(numbers[0]) == 4 else ["dmy", "my"] if "." in folded else ["dmy", "mdy", "my"]
    else:
        return []
    candidates = [dict(zip(order, numbers, strict=True)) for order in orders if len(order) == len(numbers)]
    return list(filter(None, (_create_date(fields, int(fields["m"])) for fields in candidates)))


def _build_patterns(date: Date) -> list[str]:
    names = sorted(name for name, months in _load_month_names().items() if date.month in months)
    name = rf"(?<![a-z])(?:{'|'.join(map(re.escape, names))})(?:(?![a-z])|(?={_CONNECTORS}))"
    month = rf"(?<!\d)0?{date.month}(?!\d)"
    day = rf"(?<!\d)0?{date.day}(?!\d)" if date.day else r"(?<!\d)\d\d?(?!\d)"
    if date.day == 1:
        day = f"(?:{day}|first)"
    east_asian, vietnamese = rf"{month} ?[月월] ?{day}", rf"{day} th(?:an)?g {month}"
    if date.year is None:
        numeric = rf"\d{{4}}-{month}-{day}|(?<![\d/])(?:{day}/{month}|{month}/{day})|{day}\.{month}\."
        return [f"{day}{_GAP}{name}", f"{name}{_GAP}{day}", east_asian, vietnamese, numeric]
    if len(date.year) == 2:
        full_year = rf"\d\d ?{date.year}"
    else:  # "nineteen eighty-seven" is converted to "19 87"
        full_year = f"{date.year[:2]} ?{date.year[2:]}|{int(date.year) + BUDDHIST_ERA_OFFSET}"
    year = rf"(?<!\d)(?:{full_year})(?!\d)"
    if date.day is None:
        return [
            f"{name}{_GAP}(?:{day}{_GAP})?{year}",
            f"{year}{_GAP}{name}",
            f"{year} ?[./年년-] ?{month}",
            f"{month}(?:/{day}/|[./-]| nam ){year}",
        ]
    any_year = rf"(?:{year}|(?<!\d){date.year[-2:]}(?!\d))"
    return [
        f"{day}{_GAP}{name}{_GAP}{any_year}",
        f"{name}{_GAP}{day}{_GAP}{any_year}",
        f"{year}{_GAP}{name}{_GAP}{day}",
        f"{year}{_GAP}{day}{_GAP}{name}",
        f"{year}{_GAP}{month}{_GAP}{day}",
        f"{any_year} ?[年년] ?{east_asian}",
        f"{vietnamese}{_GAP}{year}",
        rf"(?<!\d[./-]){day} ?[ ./-] ?{month} ?[ ./-] ?{any_year}",
        rf"(?<!\d[./-]){month} ?[/-] ?{day} ?[/-] ?{any_year}",  # with dots, the day always comes first
        rf"(?<!\d)(?:{full_year}){date.month:02}{date.day:02}(?!\d)",
    ]


def compile_date(keyword: str) -> Matcher | None:
    """Return None unless `keyword` is a date. An ambiguous numeric date matches under either interpretation."""
    dates = parse_dates(keyword)
    if not dates:
        return None
    pattern = re.compile("|".join(pattern for date in dates for pattern in _build_patterns(date)))
    # Every match contains one of these, and a substring test is much faster than the pattern.
    substrings = {
        substring
        for date in dates
        for substring in (
            (date.year[-2:], str(int(date.year) + BUDDHIST_ERA_OFFSET)) if date.year else (str(date.day), "first")
        )
    }
    return lambda text: any(part in text.folded for part in substrings) and pattern.search(text.folded) is not None
