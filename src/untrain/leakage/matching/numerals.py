"""Match a number by its value, in digits or in words, and a phone number by its national significant number."""

import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal

import regex

from untrain.leakage.matching.normalization import Matcher, NormalizedText, fold_text
from untrain.leakage.matching.phrases import MIN_IDENTIFIER_DIGITS

_HAN_DIGITS = "\u3007零一二两三四五六七八九"
# A single character is a numeral only before a unit of time, and 万一 and 千万 are also adverbs.
_HAN_NUMERAL = re.compile(
    rf"(?<![\d.,万千])(?![万千]{{2}}|万)(?:[\d{_HAN_DIGITS}十百千万亿億]{{2,20}}|[{_HAN_DIGITS}十](?=[年月日岁歳]))"
)
_MYRIAD = 10_000


def _convert_han_numeral(match: re.Match[str]) -> str:
    if match[0].isdecimal():
        return match[0]
    values = [2 if character == "两" else int(unicodedata.numeric(character)) for character in match[0]]
    if max(values) < 10:
        return "".join(map(str, values))
    total = group = digits = 0
    for value in values:
        if value < 10:
            digits = 10 * digits + value
        elif value < _MYRIAD:
            group, digits = group + (digits or 1) * value, 0
        else:
            total, group, digits = total + (group + digits) * value, 0, 0
    return str(total + group + digits)


def convert_number_words(text: str) -> str:
    """Return `text` with its numbers in digits. An isolated "one" or "first" is rarely a number, and is kept."""
    from text_to_num import alpha2digit

    if not text.isascii():
        # text2num rejects lone surrogates.
        text = _HAN_NUMERAL.sub(_convert_han_numeral, text.encode(errors="replace").decode())
    return str(alpha2digit(text, "en", threshold=2))


MIN_CODE_DIGITS = 4  # a shorter number needs its unit, and is not recognized when dictated digit by digit
MAX_PHONE_DIGITS = 17

_SCALE_EXPONENTS = {
    **dict.fromkeys(("thousand", "k", "千"), 3),
    **dict.fromkeys(("万", "萬", "만"), 4),
    "lakh": 5,
    **dict.fromkeys(("million", "mio", "mn", "m"), 6),
    "crore": 7,
    **dict.fromkeys(("亿", "億", "억"), 8),
    **dict.fromkeys(("billion", "bn"), 9),
}
NUMBER = re.compile(
    r"(?:(?P<grouped>[1-9]\d{0,2}(?P<separator>[,.' ])(?:\d\d,)*\d{3}(?:(?P=separator)\d{3})*)"
    r"(?:(?!(?P=separator))[.,](?P<fraction>\d+))?(?![.,]?\d)"
    r"|(?P<digits>\d+(?:[.,]\d+)*|(?<![\w.])\.\d+))"
    rf"(?: ?(?P<scale>{'|'.join(_SCALE_EXPONENTS)})(?![a-z]))?"
)
_PERCENT = regex.compile(r"%|per ?cent|pro[cz]ent|pour ?cent|por ?ciento|процент")
_CURRENCY = regex.compile(r"\p{Sc}|dollar|buck|euro|pound|rupee|[元円]|(?<![a-z])(?:usd|eur|gbp|jpy|inr|yen|yuan)")
_NUMBER_KEYWORD = regex.compile(
    rf"(?P<sign>[-+])?(?P<unit>{_CURRENCY.pattern})? ?(?P<number>(?!0\d){NUMBER.pattern})"
    rf" ?(?P<unit>%|(?:{_CURRENCY.pattern})s?)?"
)
PHONE_NUMBER = re.compile(r"\+? ?\(?\d(?:[ ()./-]{0,3}\d){6,}")


def _parse_values(match: re.Match[str]) -> list[Decimal]:
    """Return the values that a match of `NUMBER` can have, the most likely one first."""
    if grouped := match["grouped"]:
        groups = re.split(r"\D", grouped)
        values = [Decimal(f"{''.join(groups)}.{match['fraction'] or 0}")]
        if match["separator"] == "." and len(groups) == 2 and not match["fraction"] and groups[1] != "000":
            values.insert(1 if grouped.endswith("0") else 0, Decimal(grouped))
        elif match["separator"] == " " and not any(group.startswith("0") for group in groups):
            values += map(Decimal, groups)
    else:
        groups = re.split(r"\D", match["digits"])
        values = [Decimal(".".join(groups))] if len(groups) == 2 else []
        # Otherwise it is an integer, a date such as 4.3.1987, or a list without spaces.
        if len(groups) != 2 or ("," in match["digits"] and len(groups[1]) > 2 and groups[0] != "0"):
            values += [Decimal(group) for group in groups if group and (len(group) <= 2 or group[0] != "0")]
    if match["scale"]:
        return [value.scaleb(_SCALE_EXPONENTS[match["scale"]]) for value in values] + values
    return values


def _compile_digit_sequence(digits: str) -> Matcher:
    """Return a matcher for the digits of a code in any grouping, such as "4 8 2 1"."""
    if len(digits) >= MIN_IDENTIFIER_DIGITS:
        body = r"(?:, |[ ()./-]{0,3})".join(digits)
        pattern = re.compile(rf"(?<!\d)(?<!\d[.,]){body}(?![.,]?\d| \d{{3}}\b)")
    else:
        body = r"(?:, |[ -]?)".join(digits)
        pattern = re.compile(rf"(?<!\d)(?<!\d[ .,-]){body}(?![ .,-]?\d)")
    is_range = len(digits) == MIN_CODE_DIGITS and digits[:2] < digits[2:]
    ranges = {f"{digits[:2]}{separator}{digits[2:]}" for separator in ("-", ", ") if is_range}
    return lambda text: any(match[0] not in ranges for match in pattern.finditer(text.folded))


def compile_number(keyword: str) -> Matcher | None:
    """Return None unless `keyword` is one number, optionally with a sign, a currency or a percent sign."""
    parsed = _NUMBER_KEYWORD.fullmatch(fold_text(keyword).strip())
    number = NUMBER.fullmatch(parsed["number"]) if parsed else None
    if number is None or len(re.findall(r"\D", number["digits"] or "")) > 1:
        return None
    value, is_negative = _parse_values(number)[0], parsed["sign"] == "-"
    needs_unit = parsed["unit"] and value < 10 ** (MIN_CODE_DIGITS - 1)
    unit = (_PERCENT if parsed["unit"] == "%" else _CURRENCY) if needs_unit else None
    digits = parsed[0].replace(" ", "")
    match_digits = _compile_digit_sequence(digits) if digits.isdecimal() and len(digits) >= MIN_CODE_DIGITS else None

    def match_number(text: NormalizedText) -> bool:
        for match in NUMBER.finditer(text.folded):
            has_sign = not is_negative or regex.search(r"(?:-\p{Sc}?|minus |negative )$", text.folded[: match.start()])
            if has_sign and value in _parse_values(match):
                return unit is None or unit.search(text.folded) is not None
        return match_digits is not None and match_digits(text)

    return match_number


def _iterate_candidates(sequence: str, last_digits: str) -> Iterator[tuple[str, bool]]:
    """Yield the runs of digit groups in `sequence` that end in `last_digits`, and whether each starts `sequence`."""
    groups = list(re.finditer(r"\d+", sequence))
    for end in (group.end() for group in groups):
        if re.sub(r"\D", "", sequence[:end]).endswith(last_digits):
            yield sequence[:end], True
            if not sequence.startswith("+"):
                yield from ((sequence[group.start() : end], False) for group in groups[1:] if group.start() < end)


def compile_phone_number(keyword: str) -> Matcher | None:
    """Return None unless `keyword` has the form of a phone number. Country codes and trunk prefixes may differ."""
    expected = re.sub(r"^00(?=[1-9])", "+", fold_text(keyword).strip().replace("(+", "+("))
    digits = re.sub(r"\D", "", expected)
    if not PHONE_NUMBER.fullmatch(expected) or len(digits) > MAX_PHONE_DIGITS or re.fullmatch(r"\d+\.\d+", expected):
        return None
    from phonenumbers import MatchType, is_number_match

    def is_same_number(candidate: str, is_complete: bool) -> bool:
        if expected.isdecimal() and re.sub(r"\D", "", candidate) == digits:
            return digits.startswith("0")  # otherwise `compile_number` decides: it may be part of a larger number
        match_type = is_number_match(expected, candidate)
        if match_type == MatchType.SHORT_NSN_MATCH:  # one of them has no area code
            is_shorter = len(re.sub(r"\D", "", candidate)) < len(digits)
            return is_complete and is_shorter and not expected.isdecimal()
        return match_type in (MatchType.NSN_MATCH, MatchType.EXACT_MATCH)

    return lambda text: any(
        is_same_number(*candidate)
        for sequence in PHONE_NUMBER.findall(text.folded)
        for candidate in _iterate_candidates(sequence.strip(), digits[-MIN_IDENTIFIER_DIGITS:])
    )
