import re
from dataclasses import replace

import pytest

from sample_statements import INPUTS, TICKETS
from untrain.provenance.statements import write_statements

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def page(browser):
    return browser.new_page(viewport={"width": 360, "height": 700}, offline=True)


def count_printed_pages(page, paper_format):
    return len(re.findall(rb"/Type /Page\b", page.pdf(format=paper_format)))


@pytest.mark.parametrize("name", INPUTS)
def test_statement_with_a_long_ticket_prints_on_one_page(page, tmp_path, name):
    (path,) = write_statements(tmp_path, [replace(INPUTS[name], ticket="W" * 5000)])
    page.goto(path.as_uri())
    assert [count_printed_pages(page, paper_format) for paper_format in ("A4", "Letter")] == [1, 1]


def test_any_ticket_stays_text_and_keeps_the_layout_of_the_longest_statement(page, tmp_path):
    requests = [replace(INPUTS["repeated-unconfirmed"], ticket=ticket) for ticket in TICKETS]
    for ticket, path in zip(TICKETS, write_statements(tmp_path, requests), strict=True):
        page.goto(path.as_uri())
        assert page.locator("#ticket *").count() == 1
        assert ticket[:100] in page.inner_text("#ticket") or not ticket.isprintable()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert count_printed_pages(page, "Letter") == 1
    assert count_printed_pages(page, "A6") > 1  # the count can detect an overflow
