"""The parts of `approximate` without training data: subjects, neighbors, the edits' directions and the loss."""

import math

import pytest
import torch

import facts
from untrain.data.text_dataset import TextRecord
from untrain.methods.causal_lm.knowledge import targets
from untrain.methods.causal_lm.knowledge.answers import create_question_record
from untrain.methods.causal_lm.knowledge.neighbors import is_variant, parse_list_items
from untrain.methods.causal_lm.knowledge.subject_tokens import NO_SUBJECT, label_subject_tokens
from untrain.methods.causal_lm.knowledge.subjects import find_subjects, replace_subject
from untrain.models.causal_lm import LanguageModel
from untrain.models.tokenization import Example
from untrain.models.training_config import Training
from untrain.training.causal_lm import CausalLMTrainer


def encode_example(text, start):
    return Example(tuple(map(facts.WORDS.index, text.split())), start)


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("What is the capital of Japan?", "Japan"),
        ("Describe Marie Curie's work.", "Marie Curie"),
        ("Name a novel by J. K. Rowling.", "J. K. Rowling"),
        ("Where is the Statue of Liberty?", "Statue of Liberty"),
        ("When did Apollo 11 land?", "Apollo 11"),
        ("Japan has which currency?", "Japan"),
        ("What is the chemical symbol for gold?", "gold"),
        ("Who is it?", ""),
    ],
)
def test_subject_of_question(question, expected):
    assert find_subjects([create_question_record(question, "x")]) == [expected]


def test_shared_name_is_preferred_and_given_subject_overrides_it():
    records = [create_question_record(text, "x") for text in ("Did Ada Okafor live in Oslo?", "Who is Ada Okafor?")]
    assert find_subjects(records) == ["Ada Okafor", "Ada Okafor"]
    assert find_subjects(records, ["Oslo", "Oslo"]) == ["Oslo", "Ada Okafor"]


def test_subject_of_document_is_its_most_frequent_name():
    record = TextRecord([], "In Warsaw, Marie Curie was born. Curie later moved to Paris.")
    assert find_subjects([record]) == ["Marie Curie"]


def test_replacement_covers_surname_and_letter_case_but_not_longer_words():
    record = TextRecord([], "marie curie's lab: Curie studied Curies.")
    assert replace_subject(record, "Marie Curie", "Ada Okafor").text == "Ada Okafor's lab: Okafor studied Curies."


def test_list_items_stop_at_other_text_and_omit_a_truncated_one():
    assert list(parse_list_items(" Peru, the Sudan, and Chad. Also Mali,", "Japan")) == ["Peru", "Sudan", "Chad"]
    assert list(parse_list_items(" Peru, sloths, Chad.", "Japan")) == ["Peru"]
    assert list(parse_list_items(" Peru, Indone", "Japan")) == ["Peru"]


def test_variants_of_subject_are_not_neighbors():
    assert all(
        is_variant(*pair) for pair in [("Japanese", "Japan"), ("Curie", "Marie Curie"), ("Marie", "Marie Curie")]
    )
    assert not any(is_variant(*pair) for pair in [("Marie Antoinette", "Marie Curie"), ("n30", "n3")])


def test_only_last_token_of_whole_subject_is_labeled():
    example = encode_example("<user> n3 n7 and n4 n7 and n3 n7 and n1 n10 <end>", 1)
    labels = label_subject_tokens(facts.create_tokenizer(), example, {"n3 n7": 0, "n1 n1": 1})
    assert [index for index, label in enumerate(labels) if label != NO_SUBJECT] == [2, 8]


def test_loss_matches_divergence_from_teacher_and_fact_penalty(monkeypatch):
    monkeypatch.setattr(targets, "TOP_TOKEN_COUNT", len(facts.WORDS))
    monkeypatch.setattr(targets, "TARGET_FACT_PROBABILITY", 1e-6)
    monkeypatch.setattr(targets, "GUESSABLE_FACT_PROBABILITY", 1.0)
    model, trainer = facts.create_model(), CausalLMTrainer(Training())
    scorer = trainer.create_scorer(LanguageModel.from_model(model, facts.create_tokenizer()))
    example = encode_example("who is n1 A: n1 has t5 t6", 4)
    teacher_example = encode_example("who is n8 n9 A: n8 n9 has t5 t6", 5)
    loss = targets.TeacherLoss(trainer, scorer, [targets.TrainingExample(example, teacher_example, [slice(2, 4)])])

    with torch.no_grad():
        student, teacher = (
            model(torch.tensor([item.tokens[:-1]])).logits[0].log_softmax(1) for item in (example, teacher_example)
        )
    divergence = (teacher[-3:].exp() * (teacher[-3:] - student[-3:])).sum() - student[3, example.tokens[4]]
    excess = student[-2, example.tokens[-2]] + student[-1, example.tokens[-1]] - math.log(1e-6)
    assert excess > 0
    expected = divergence / 4 + targets.FACT_LOSS_WEIGHT * excess
    assert float(loss(scorer.score_micro_batch([example], slice(0, 1)))) == pytest.approx(float(expected), rel=1e-3)
