"""Files of requests, as people save them."""

from datetime import date

import pandas as pd
import pytest

from untrain.errors import InputError
from untrain.provenance.receipts import ReceiptKey
from untrain.queueing.intake import read_requests
from untrain.queueing.subjects import fold_id
from untrain.tables.dates import parse_date


@pytest.mark.parametrize(
    "cell",
    [
        *("2026-03-04", "2026/3/4", "20260304", "2026. 3. 4.", "2026-03-04T23:30:00-08:00", "2026-03-04 09:15:00"),
        *("4 March 2026", "March 4, 2026", "Wed, 04 Mar 2026 10:00:00 +0100", "4th of March 2026", "04-Mar-26"),
        *("04/Mar/26 2:05 PM", "4. März 2026", "4 mars 2026", "4 de marzo de 2026", "2026年3月4日", "2026년 3월 4일"),
        "46085",
    ],
)
def test_unambiguous_spellings_give_one_date(cell):
    assert parse_date(cell, None, "Row 2") == date(2026, 3, 4)


@pytest.mark.parametrize(
    ("cell", "order", "expected"),
    [
        ("25/12/2026", None, date(2026, 12, 25)),
        ("12/25/2026 3:04 PM", None, date(2026, 12, 25)),
        ("Fri 12/25/2026", None, date(2026, 12, 25)),
        ("10:30 25/12/2026", None, date(2026, 12, 25)),
        ("05.05.2026", None, date(2026, 5, 5)),
        ("03/04/2026", "dmy", date(2026, 4, 3)),
        ("03/04/2026", "mdy", date(2026, 3, 4)),
        ("26.03.04", "ymd", date(2026, 3, 4)),
        ("2026-03-04", "dmy", date(2026, 3, 4)),
    ],
)
def test_numeric_date_follows_its_order(cell, order, expected):
    assert parse_date(cell, order, "Row 2") == expected


@pytest.mark.parametrize(
    "cell", ["March 2026", "4 March", "2026", "7", "12:30", "Monday", "soon", "31/02/2026", "0001-01-01", "1970-01-01"]
)
def test_incomplete_date_is_rejected(cell):
    with pytest.raises(InputError, match="Row 2 has .* not a complete date"):  # noqa: RUF043
        parse_date(cell, None, "Row 2")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("T1,7,2026-03-04\nT2,8,03/04/2026", "Row 3 of .* could be 2026-03-04 or 2026-04-03"),
        ("T1,7,Wed 03/04/2026", "Row 2 of .* could be 2026-03-04 or 2026-04-03"),
        ("T1,7,25/12/24", "Row 2 of .* could be 2024-12-25 or 2025-12-24"),
        ("T1,7,2926-03-04", "Row 2 of .* in the future"),
        ("T1,7,2026-03-04\nT1,8,2026-03-04", "Row 3 of .* repeats the ticket 'T1' with another id than row 2"),
        ("T1,7,2026-03-04\nT2,,2026-03-04", "Row 3 of .* no value in the column 'customer'"),
        ("T1,1.23457E+15,2026-03-04", "lost its last digits"),
    ],
)
def test_bad_row_is_named(tmp_path, rows, message):
    (tmp_path / "requests.csv").write_text(f"ticket,customer,received\n{rows}\n")
    with pytest.raises(InputError, match=message):
        read_requests(tmp_path / "requests.csv", "customer", None, ReceiptKey())


def test_workbook_with_other_headers_and_a_repeated_row(tmp_path):
    dates = [date(2026, 3, 5), date(2026, 3, 4), date(2026, 3, 6)]
    table = pd.DataFrame({"Ticket No.": ["T1", "T1", "T2"], "Customer ID": [7, 7, 8.0], "Date received": dates})
    table.to_excel(tmp_path / "requests.xlsx", index=False, startrow=2)
    key = ReceiptKey()
    requests = [entry.request for entry in read_requests(tmp_path / "requests.xlsx", "customer", None, key)]
    assert [(request.ticket, request.subject.exact, request.received) for request in requests] == [
        ("T1", key.hash_id("7"), dates[1]),
        ("T2", key.hash_id("8"), dates[2]),
    ]


@pytest.mark.parametrize(
    ("names", "id_column"),
    [
        (["user"], "customer"),
        (["id", "user_id"], "customer"),
        (["id", "email"], "customer"),
        (["#", "customer"], "id"),
        (["id", "customer_id"], "id"),
    ],
)
def test_column_of_other_ids_is_not_guessed(names, id_column):
    with pytest.raises(InputError, match="subject ids"):
        read_requests([dict.fromkeys(["ticket", "received", *names], "2026-03-04")], id_column, None, ReceiptKey())


@pytest.mark.parametrize(("others", "id_column"), [({}, "customer"), ({"notes": "by post"}, "id")])
def test_column_id_is_used_where_it_is_unambiguous(others, id_column):
    rows, key = [{"ticket": "T1", "id": "7", "received": "2026-03-04", **others}], ReceiptKey()
    assert read_requests(rows, id_column, None, key)[0].request.subject.exact == key.hash_id("7")


@pytest.mark.parametrize(("cell", "order"), [("12/25/2026", "dmy"), ("25.12.2026", "mdy"), ("03/04/2026", "ymd")])
def test_date_that_contradicts_the_order_is_rejected(cell, order):
    with pytest.raises(InputError, match=f"not a complete date in the order {order}"):
        parse_date(cell, order, "Row 2")


@pytest.mark.parametrize("spelling", ["01043", "1043.00", "1,043", "1.043", "10 43", "#1043", "C-1043", "1.043E+03"])
def test_spellings_of_a_number_share_a_form(spelling):
    assert "1043" in fold_id(spelling)


@pytest.mark.parametrize(("first", "second"), [("1-23", "12-3"), ("A7", "B7"), ("10", "100"), ("1.5", "15")])
def test_distinct_ids_have_distinct_folded_forms(first, second):
    assert fold_id(first)[0] != fold_id(second)[0]
