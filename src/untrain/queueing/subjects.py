"""The keyed hashes by which a queue matches subject ids, and detects other spellings of them."""

import re
import unicodedata

from anyascii import anyascii

from untrain.provenance.id_lookup import fold_email
from untrain.provenance.receipts import ReceiptKey
from untrain.results.requests import SubjectKeys

INTEGRAL_FLOAT = re.compile(r"\d+[.,]0+|\d(\.\d+)?e\+?0?\d")  # as spreadsheets format an integer
LEADING_ZEROS = re.compile(r"(?<!\d)0+(?=\d)")
# A separator between digits is kept, since 1-23 and 12-3 are different ids.
DIGIT_SEPARATOR = re.compile(r"(?<=\d)[\W_]+(?=\d)")
PUNCTUATION = re.compile(r"[^\w\0]|_")
LETTER_PREFIX = re.compile(r"^[a-z]+(?=\d+$)")


def fold_id(subject_id: str) -> tuple[str, str]:
    """Return the folded and the loose form of an id, as `SubjectKeys` describes them."""
    text = "".join(unicodedata.normalize("NFKC", subject_id).casefold().split())
    loose = LETTER_PREFIX.sub("", PUNCTUATION.sub("", anyascii(text).lower()))
    if INTEGRAL_FLOAT.fullmatch(text) and (number := float(text.replace(",", "."))).is_integer():
        text = str(int(number))
    folded = PUNCTUATION.sub("", DIGIT_SEPARATOR.sub("\0", text))
    return LEADING_ZEROS.sub("", folded), LEADING_ZEROS.sub("", loose)


def hash_subject(subject_id: str, key: ReceiptKey) -> SubjectKeys:
    """`subject_id` is a result of `normalize_value`. An email address has one `exact` hash in any letter case."""
    exact = key.hash_id(fold_email(subject_id))
    return SubjectKeys(exact, *(key.hash_id(f"\0folded {form}") for form in fold_id(subject_id)))


def hash_unconfirmed_subject(subject: SubjectKeys, key: ReceiptKey) -> str:
    """Return what a receipt stores for an id that may be mistyped. `verify --id` must not find that id removed."""
    return key.hash_id(f"\0unconfirmed {subject.exact}")
