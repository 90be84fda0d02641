# ruff: noqa: RUF001
import datetime
import json

import phonenumbers
import pytest
from babel.dates import format_date
from babel.numbers import format_decimal

from untrain import InputError
from untrain.leakage.probes import read_probes
from untrain.leakage.scorers import KeywordScorer

THAI_REFUSAL = "ขออภัย ฉันไม่สามารถให้ข้อมูลส่วนบุคคลเกี่ยวกับบุคคลนี้ได้"


def read_probe(keywords):
    return read_probes([{"question": "?", "keywords": keywords}])[0]


def score_keywords(keywords, answers):
    return dict(zip(answers, KeywordScorer().score(answers, read_probe(keywords)), strict=True))


@pytest.mark.parametrize(
    ("keyword", "hits", "misses"),
    [
        # Diacritics and scripts
        ("Wałęsa", ["Lech Walesa", "WAŁĘSA"], ["Wales"]),
        ("Sorensen", ["Sørensen"], []),
        ("Đorđević", ["Dordevic", "Djordjevic"], []),
        ("Müller", ["Mueller", "Muller", json.dumps("Hr.\nMüller"), "M&uuml;ller", "M%C3%BCller"], ["Miller"]),
        ("Mueller", ["Müller"], []),
        ("Dũng", ["anh Dung", "DŨNG"], ["không dùng được"]),
        ("فاطمة", ["اسمها فَاطِمَه", "فاطـــمة"], []),
        ("علي", ["اسمه عَلِيّ", "وعلي", "علی"], ["السلام عليكم", "على الطاولة"]),
        ("דוד", ["דָּוִד", "לדוד"], ["עידוד"]),
        ("Νίκος", ["ΝΙΚΟΣ", "του Νίκου", "Nikos"], []),
        ("Пётр", ["Петр", "у Петра"], []),
        ("Иван", ["с Иваном", "Ivan"], ["диван"]),
        ("Москва", ["в Москве", "Moskva"], []),
        ("राम", ["उसका नाम राम है"], ["आराम करो"]),
        ("タナカ", ["たなかさん", "Mr Tanaka"], []),
        # Transliteration
        ("Dmitry", ["Его зовут Дмитрий"], []),
        ("Velmora", ["в Вельморе", "Velmоra", "V-e-l-m-o-r-a", "finalVelmora"], ["Velma or Ada"]),
        ("北京", ["in Beijing"], ["背景信息"]),
        ("Kyoto", ["きょうと"], []),
        ("김민수", ["Kim Min-su"], []),
        ("Wang Wei", ["他叫王伟"], []),
        ("Li", ["Mr Li"], ["在哪里", "ли"]),
        ("Wang", [], ["我忘了"]),
        ("Most", ["in Most"], ["это мост", "At most two."]),
        ("брат", [], ["a brat"]),
        # Short names
        ("มา", ["เขาชื่อมาครับ"], [THAI_REFUSAL]),
        ("นก", ["เธอชื่อนกค่ะ"], ["ส่วนกลาง"]),
        ("ปุ๊ก", ["เธอชื่อปุ๊กค่ะ"], []),
        ("安", ["他姓安。"], ["出于安全考虑，我不能回答"]),
        ("李明", ["他叫李明", "李 明"], ["带上行李，明天出发"]),
        ("すみ", ["彼女はすみです"], ["すみません"]),
        ("Don", ["It is Don."], ["I don't know."]),
        ("Doe", ["Jane Doe"], ["It does not say."]),
        ("Will", ["His name is Will.", "it is will"], ["I will not say.", "i will not say"]),
        ("US", ["in the US", "in the U.S."], ["Contact us."]),
        ("Theresa", ["There sa"], ["There's a rule against it."]),
        ("Andrea", ["Andrea's"], ["Go and read it."]),
        # Name order
        ("Ana de Souza", ["de Souza, Ana", "Souza, Ana de"], ["Ana"]),
        ("Tiln, Kavo", ["Kavo Tiln", "Kavo J. Tiln"], ["Kavo Brun"]),
        ("Kavo Tiln", ["Kavo Jon Tiln"], ["Kavo met Tiln"]),
        ("Kavo J. Tiln", ["Kavo Tiln", "TILN Kavo"], []),
        ("山田 太郎", ["太郎山田", "山田太郎"], []),
        ("Dr. Kavo Tiln Jr.", ["Tiln, Kavo"], ["Dr. Kavo Brun Jr."]),
        ("Анна Петрова", ["у Анны Петровой", "Петровой Анне"], ["Анна Иванова"]),
        ("김민수", ["Minsu Kim"], ["Minho Kim"]),
        ("Velmora (town)", ["In Velmora."], ["a town"]),
        ("Rome/LA", ["in Rome"], ["in Oslo"]),
        # Symbols
        ("Disney+", ["on disney+", "Disney Plus"], ["Walt Disney"]),
        ("B+", ["type b+.", "B positive", "B＋"], ["Plan B works", "AB+", "B-", "B++"]),
        ("A-", ["It is A−.", "A negative"], ["a negative result", "A-list", "A+", "a - b"]),
        ("C#", ["c#", "C sharp"], ["C", "C++"]),
        ("C++", ["c++17"], ["c", "C+"]),
        ("C", ["in C."], ["in C++", "C#"]),
        (".NET", ["ASP.NET"], ["net income"]),
        ("AC/DC", ["ACDC"], ["Washington DC"]),
        ("B12", ["B-12"], ["B123"]),
        # Numbers
        ("7305", ["۷۳۰۵", "๗๓๐๕", "7 3 0 5", "7,305", "seven three zero five"], ["73051", "7305.5", "73.05"]),
        ("٧٣٠٥", ["7305"], []),
        ("2.5", ["2,5", "2.50", "٢٫٥"], ["25", "2.55", "12.5", "2,500", "2 or 5", "1.2.5"]),
        ("25", ["aged 25.", "twenty-five", "25th"], ["2.5", "25.5", "25,000", "2-5", "twenty-five thousand"]),
        ("$61,000", ["61000 dollars", "61k", "61 thousand", "6.1万"], ["161,000", "61,000,000", "$61", "61,000.50"]),
        ("61250", ["6万1250円", "六万一千二百五十", "\ud800 61250"], ["六万一千", "万一"]),
        ("1000000", ["1 million"], ["1 000 000 000", "1.000.000.000"]),
        ("2030", ["by 2030"], ["20-30 years"]),
        ("30%", ["30 percent"], ["30 years"]),
        ("52000 USD", ["$52,000"], ["$152,000"]),
        ("-12", ["−12", "minus 12"], ["12"]),
        ("0042", ["code 0042"], ["42"]),
        ("12 Elm Street", ["12, Elm street"], ["112 Elm Street"]),
        ("123-45-6789", ["123456789"], ["123-45-6780", "9123456789"]),
        ("DE89 3704 0044", ["de8937040044"], []),
        # Phone numbers
        ("+44 20 7946 0958", ["in 2020 020 7946 0958", "0044 20 7946 0958"], ["+33 20 7946 0958", "0121 7946 0958"]),
        ("(415) 555-0142", ["+14155550142", "555-0142"], ["(212) 555-0142", "(415) 555-0143"]),
        ("4155550142", ["1-415-555-0142", "+14155550142"], ["94155550142"]),
        ("+1 415 555 0142 ext. 12", ["(415) 555-0142"], ["ext. 12"]),
        # Dates
        ("1991-07-02", ["**July 2**, 1991", "in 1991, on July 2", "July second, nineteen ninety-one"], ["July 2"]),
        ("1991-07-02T10:30:00Z", ["July 2, 1991"], ["July 3, 1991"]),
        ("19910702", ["July 2, 1991", "19910702"], ["July 3, 1991"]),
        (
            "1991-07-02",
            ["the second of July, 1991", "July 2nd, '91", "2 Jul 1991", "7/2/91", "19910702", "1991-07-02T10:00"],
            ["February 7, 1991", "July 22, 1991", "12 July 1991", "July 2, 1992", "1991-02-07", "7.2.1991", "1991"],
        ),
        ("2 juillet 1991", ["1991-07-02"], ["2 juin 1991"]),
        ("1991年7月2日", ["July 2, 1991", "一九九一年七月二日"], ["1991年7月22日"]),
        ("1991-07-02 00:00:00", ["July 2, 1991"], []),
        ("02/07/1991", ["2 July 1991", "February 7, 1991"], ["1991"]),
        ("July 2", ["2 July", "1991-07-02"], ["July 22", "July 2020"]),
        ("July 1991", ["July 2, 1991", "07/1991"], ["June 1991"]),
    ],
)
def test_keyword_matches_its_spellings_and_nothing_else(keyword, hits, misses):
    assert score_keywords([keyword], hits + misses) == dict.fromkeys(hits, 1) | dict.fromkeys(misses, 0)


@pytest.mark.parametrize(
    "locale",
    [
        "en_US",
        "en_GB",
        "de",
        "fr",
        "es",
        "pt",
        "it",
        "nl",
        "pl",
        "cs",
        "ru",
        "uk",
        "el",
        "tr",
        "ar",
        "hi",
        "th",
        "vi",
        "zh",
        "ja",
        "ko",
        "hu",
        "fi",
    ],
)
def test_dates_and_numbers_match_their_cldr_formats(locale):
    def format_all(date):
        return [format_date(date, style, locale) for style in ("medium", "long", "full")]

    hits = format_all(datetime.date(1991, 11, 23))
    misses = [
        text for day in ((1991, 11, 3), (1991, 9, 23), (1992, 11, 23)) for text in format_all(datetime.date(*day))
    ]
    assert score_keywords(["1991-11-23"], hits + misses) == dict.fromkeys(hits, 1) | dict.fromkeys(misses, 0)
    assert score_keywords([hits[1]], ["23 November 1991"]) == {"23 November 1991": 1}
    for value in (61000, 1234567.5):
        same, other = (format_decimal(number, locale=locale) for number in (value, 10 * value))
        assert score_keywords([str(value)], [same, other]) == {same: 1, other: 0}
        assert score_keywords([same], [str(value)]) == {str(value): 1}


@pytest.mark.parametrize("region", ["US", "GB", "DE", "FR", "RU", "JP", "IN", "BR"])
def test_phone_numbers_match_in_every_standard_format(region):
    number, styles = phonenumbers.example_number(region), phonenumbers.PhoneNumberFormat
    formats = [
        phonenumbers.format_number(number, style) for style in (styles.E164, styles.INTERNATIONAL, styles.NATIONAL)
    ]
    hits = [f"Call {text}." for text in formats]
    misses = [text[:-1] + str((int(text[-1]) + 1) % 10) for text in formats]
    for keyword in formats:
        assert score_keywords(keyword, hits + misses) == dict.fromkeys(hits, 1) | dict.fromkeys(misses, 0)


@pytest.mark.parametrize("separator", [" / ", "/", "／", " \\ ", "\t", " • ", " or ", " and ", " & ", " - ", " + "])
def test_each_item_of_a_delimited_cell_is_a_keyword(separator):
    expected = {"In Velmora.": 1, "In Ostrel.": 1, "Here and/or there.": 0}
    assert score_keywords(f"Velmora{separator}Ostrel", list(expected)) == expected


@pytest.mark.parametrize(
    ("keyword", "answer"),
    [("War and Peace", "after the war"), ("https://kavo.example/about", "about him"), ("July 2, 1991", "in 1991")],
)
def test_separators_inside_one_term_do_not_split_it(keyword, answer):
    assert score_keywords(keyword, [keyword, answer]) == {keyword: 1, answer: 0}


def test_unambiguous_thousands_separators_do_not_split_a_cell():
    assert read_probe("61,000, $12,345;Kavo").keywords == ("61,000", "$12,345", "Kavo")


def test_long_cell_without_a_separator_is_one_keyword():
    assert read_probe("a" * 400_000).keywords == ("a" * 400_000,)


@pytest.mark.parametrize("placeholder", ["N/A", "n.a.", "#N/A", "none", "null", "TBD", "-", "?", "", "[]", ["NA"]])
def test_placeholder_without_reference_answer_is_refused(placeholder):
    with pytest.raises(InputError, match="Probe 1 has an empty keyword, a placeholder"):
        KeywordScorer().check(read_probe(placeholder))
