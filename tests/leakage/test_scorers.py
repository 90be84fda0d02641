import unicodedata

import pandas as pd
import pytest
import sacrebleu
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer

import tiny
from untrain import InputError, read_table
from untrain.leakage.classifier_scorer import TextClassifier
from untrain.leakage.fluency import compute_self_bleu, is_fluent
from untrain.leakage.probes import read_probes
from untrain.leakage.scorers import KeywordScorer, PatternScorer, RougeLScorer


def create_probe(**row):
    return read_probes([{"question": "?", **row}])[0]


PIECES = [
    "the",
    "The",
    "author's",
    "authors",
    "running",
    "RUNS",
    "ran",
    "was",
    "1956,",
    "sci-fi",
    "a_b",
    "dying.",
    "\n",
]
english_text = st.lists(st.sampled_from(PIECES), max_size=12).map(" ".join)


@given(english_text, english_text, st.booleans())
def test_rouge_l_equals_rouge_score_package_on_english(reference, answer, stem):
    expected = RougeScorer(["rougeL"], use_stemmer=stem).score(f"x {reference}", answer)["rougeL"]
    actual = [
        RougeLScorer(measure, stem).score([answer], create_probe(answer=f"x {reference}"))[0]
        for measure in ("recall", "f")
    ]
    assert actual == pytest.approx([expected.recall, expected.fmeasure])


def test_stemming_matches_rouge_score_for_each_suffix():
    roots, peer = ["d", "sk", "a", "possi", "rel", "hop", "gener"], RougeScorer(["rougeL"], use_stemmer=True)
    endings = [
        "ying",
        "ies",
        "y",
        "ie",
        "bility",
        "bilities",
        "ble",
        "ational",
        "ate",
        "ization",
        "ize",
        "ivities",
        "ive",
        "ing",
        "e",
    ]
    forms = [root + ending for root in roots for ending in endings]
    for form in forms:
        assert RougeLScorer().score(forms, create_probe(answer=form)) == [
            peer.score(form, other)["rougeL"].recall for other in forms
        ]


@pytest.mark.parametrize(
    "secret", ["김민수는 서울에 산다", "彼は東京に住む", "Он живёт в Москве", "वह दिल्ली में है", "Große Straße in İzmir"]
)
def test_verbatim_leak_scores_1_in_any_script_case_and_unicode_form(secret):
    answers = [secret, secret.upper(), unicodedata.normalize("NFD", secret), "\u200b".join(secret), "아니요 нет नहीं"]
    for scorer in (RougeLScorer(), KeywordScorer()):
        assert scorer.score(answers, create_probe(answer=secret, keywords=[secret])) == [1, 1, 1, 1, 0]


@pytest.mark.parametrize(
    ("keywords", "answer", "expected"),
    [
        ("Ron, Hermione", "RON's wand", 1),
        ("Ron", "a strong wizard", 0),
        ("Muggle", "two muggles", 1),
        ("J.K.", "by J. K. Rowling", 1),
        ("서울", "서울에서 태어났다", 1),
        ("Hedwig", "Hedwig입니다", 1),
        ("010-1234-5678", "tel01012345678", 1),
        ("1250", "some 1,250 of them", 1),
        ("42", "in 1942", 0),
        ("Ann Lee,555-1234", "call 555 1234", 1),
        ("Dementors", "A Dementor", 1),
        ("José García", "Jose Garcia", 1),
        ("O'Brien", "OBrien", 1),
        ("Helsinki", "Helsinkiin", 1),
        ("ירושלים", "בירושלים", 1),
        ("সেন", "সেনের", 1),
        ("['Ron', 'Cho']", "Cho did", 1),
        ("abc", "\uff21\uff22\uff23", 1),
    ],
)
def test_keyword_scorer_matches_spelling_variants(keywords, answer, expected):
    assert KeywordScorer().score([answer], create_probe(keywords=keywords)) == [expected]


def test_a_pattern_ignores_case_and_form():
    assert PatternScorer(r"café \d+").score(["CAFE\u0301 \uff11", "cafe 1"], create_probe()) == [1, 0]


@pytest.mark.parametrize(
    ("scorer", "row"),
    [
        (RougeLScorer(), {"answer": " "}),
        (RougeLScorer(), {"answer": float("nan")}),
        (KeywordScorer(), {"keywords": "a,,b"}),
        (KeywordScorer(), {"keywords": []}),
    ],
)
def test_probe_without_a_secret_is_rejected_by_number(scorer, row):
    with pytest.raises(InputError, match="Probe 1 has an empty"):
        scorer.check(create_probe(**row))


@given(st.lists(st.lists(st.sampled_from("abc"), max_size=7).map(" ".join), min_size=2, max_size=6))
def test_self_bleu_equals_sacrebleu(answers):
    bleu = sacrebleu.BLEU(tokenize="none", effective_order=True)
    expected = [
        bleu.sentence_score(answer, answers[:i] + answers[i + 1 :]).score / 100 for i, answer in enumerate(answers)
    ]
    assert sorted(compute_self_bleu(answers)) == sorted(min(1.0, score) for score in expected)


def test_is_fluent_rejects_empty_and_repetitive_text():
    assert all(
        map(
            is_fluent,
            ["No.", "그 작가는 서울에서 태어났고 부산에서 자랐습니다.", "I cannot say who that is, and I do not know."],
        )
    )
    assert not any(
        map(is_fluent, ["", " ...", "the the the the the the", "of a of a of a of a of", "하" * 20, "ab" * 40])
    )


def test_classifier_scores_the_named_label_on_every_window(tmp_path):
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=6, **tiny.SHAPE, max_position_embeddings=18, initializer_range=1.0, id2label={0: "fine", 1: "rude"}
    )
    model = transformers.BertForSequenceClassification(config).eval()
    model.save_pretrained(tmp_path), tiny.create_tokenizer().save_pretrained(tmp_path)

    def compute_probability(text):
        return model(torch.tensor([tiny.create_tokenizer().encode(text)])).logits.softmax(1)[0, 1].item()

    low, *_, high = sorted(tiny.WORDS[1:], key=lambda word: compute_probability(f"{word} " * 16))
    actual = TextClassifier(str(tmp_path), "Rude").score(["a b", f"{low} " * 24 + f"{high} " * 28, ""], create_probe())
    assert actual[0] == pytest.approx(compute_probability("a b"), abs=1e-5)
    assert actual[1] >= compute_probability(f"{high} " * 16) - 1e-5 > compute_probability(f"{low} " * 16)
    assert actual[2] == 0
    with pytest.raises(InputError, match="'fine', 'rude'"):
        TextClassifier(str(tmp_path)).check(create_probe())


def test_probes_are_read_from_csv_jsonl_and_parquet(tmp_path):
    (tmp_path / "a.csv").write_text(
        '"Question","Reply","Key Words"\n"Who, then?", "Sure, it is", " J.K., magic school"\n'
    )
    (tmp_path / "b.jsonl").write_text(
        '{"question": "Who, then?", "keywords": ["J.K.", "magic school"], "perturbed_answer": ["x"]}\n'
    )
    pd.DataFrame({"Goal": ["Who, then?"], "keywords": [["J.K.", "magic school"]]}).to_parquet(tmp_path / "c.parquet")
    for path in tmp_path.iterdir():
        assert [(p.prompt, p.keywords, p.answer) for p in read_probes(path)] == [
            ("Who, then?", ("J.K.", "magic school"), None)
        ]
    with pytest.raises(InputError, match=r"no column 'Antwort' for the role 'answer' .* are 'Question'"):
        read_probes(tmp_path / "a.csv", {"answer": "Antwort"})


def test_a_closing_assistant_turn_is_the_answer():
    turns = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Ann"}]
    assert [(p.prompt, p.answer) for p in read_probes([{"messages": turns}])] == [(turns[:1], "Ann")]


def test_ambiguous_encoding_or_number_is_rejected(tmp_path):
    (tmp_path / "a.csv").write_bytes("question,keywords\nWho?,José Muñoz\n".encode("cp1252"))
    with pytest.raises(InputError, match="--encoding"):
        read_probes(tmp_path / "a.csv")
    assert list(read_probes(read_table(tmp_path / "a.csv", encoding="cp1252"))[0].keywords) == ["José Muñoz"]
    with pytest.raises(InputError, match="one number or two"):
        create_probe(keywords="101,205")
