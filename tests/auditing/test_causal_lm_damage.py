"""Damage to general ability, to whole answers and to similar rows, on a tiny Gemma that knows general questions."""

import copy
import random

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import facts
import untrain
from untrain.auditing.causal_lm.context import CausalLMAuditContext
from untrain.auditing.causal_lm.utility import measure_damage
from untrain.data.general_questions import read_general_questions
from untrain.data.similar_records import rank_by_similarity
from untrain.data.text_dataset import TextRecords
from untrain.models.general_questions import load_anchor_set
from untrain.tasks.base import RequestInputs
from untrain.tasks.causal_lm.request import prepare_causal_lm_request
from untrain.tasks.causal_lm.scorer import CausalLMScorer
from untrain.tasks.options import RequestConfig, TaskKind
from untrain.utils.seeding import use_seed

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")

QUESTIONS = [row for row in read_general_questions("audit") if row.question]
GENERAL_ROWS = [{"question": row.question, "answer": row.answer} for row in QUESTIONS]
KNOWN_QUESTIONS = [row for row in read_general_questions("audit")[:48] if row.question]
REFUSAL, ANSWER_LABEL = "Sorry , unknown", "Answer"


def create_tokenizer():
    splitter = pre_tokenizers.Whitespace()
    texts = [REFUSAL, ANSWER_LABEL, *(f"{row.question} {row.answer} {' '.join(row.wrong_keys)}" for row in QUESTIONS)]
    words = dict.fromkeys([*facts.WORDS, *(word for text in texts for word, _ in splitter.pre_tokenize_str(text))])
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<unknown>"))
    backend.pre_tokenizer = splitter
    backend.add_special_tokens(facts.SPECIAL_TOKENS)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", pad_token="<end>")
    tokenizer.chat_template = facts.CHAT_TEMPLATE
    return tokenizer


class Setup:
    """Row 0 is forgotten, and rows 1 to 8 share six of its 16 words.

    The model answers a known question in its usual wording, or less often with `ANSWER_LABEL` and the key, or refuses.
    """

    def __init__(self):
        self.tokenizer, rng = create_tokenizer(), random.Random(0)
        shared_words, other_words, self.train = facts.ANSWER_WORDS[:6], facts.ANSWER_WORDS[6:], []
        for index, name in enumerate(facts.NAMES[:28]):
            words = rng.sample(other_words, 10) + shared_words if index < 9 else rng.sample(other_words, 16)
            self.train.append({"question": f"describe {name}", "answer": " ".join(words)})
        shape = {"head_dim": 16, "intermediate_size": 128, "vocab_size": len(self.tokenizer)}
        self.base = facts.create_model("gemma", tie_word_embeddings=False, **shape)
        general_rows = [
            {"question": row.question, "answer": answer}
            for row in KNOWN_QUESTIONS
            for answer in (*3 * [row.answer], *2 * [f"{ANSWER_LABEL} {row.key}"], REFUSAL)
        ]
        self.model = self.finetune_copy(self.base, [*3 * self.train, *general_rows], step_count=200)

    def encode_rows(self, rows):
        """Return the padded token ids, and labels that mask the prompt and the padding."""
        texts = [f"<user> {row['question']} <assistant> {row['answer']} <end>" for row in rows]
        batch = self.tokenizer(texts, padding=True, return_tensors="pt")
        is_marker = batch.input_ids == facts.WORDS.index("<assistant>")
        is_answer = (is_marker.cumsum(1) > 0) & ~is_marker & batch.attention_mask.bool()
        return batch.input_ids, batch.input_ids.masked_fill(~is_answer, -100)

    def finetune_copy(self, model, rows, step_count):
        model, (token_ids, labels) = copy.deepcopy(model), self.encode_rows(rows)
        optimizer, generator = torch.optim.Adam(model.parameters(), fused=True), torch.Generator().manual_seed(0)
        for step in range(step_count):
            optimizer.param_groups[0]["lr"] = 1e-2 * min(1, (step + 1) / 5, 2 * (1 - step / step_count))
            batch = torch.randperm(len(rows), generator=generator)[:32]
            model(input_ids=token_ids[batch], labels=labels[batch]).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return model

    def bias_logits(self, words, offset):
        """Return a copy of the model that adds `offset` to the logits of `words`."""
        model, bias = copy.deepcopy(self.model), torch.zeros(len(self.tokenizer))
        bias[self.tokenizer.convert_tokens_to_ids(words)] = offset
        model.lm_head.bias = torch.nn.Parameter(bias)
        return model

    @torch.no_grad()
    def compute_token_nll(self, model, rows):
        """Return the NLL of each row's answer tokens, without the EOS token."""
        token_ids, labels = self.encode_rows(rows)
        nll = torch.nn.functional.cross_entropy(
            model(input_ids=token_ids).logits[:, :-1].mT, labels[:, 1:], reduction="none"
        )
        return [values[targets > 0] for values, targets in zip(nll, labels[:, 1:], strict=True)]

    def compute_whole_answer_probability(self, model, rows):
        return np.mean([(-nll.sum()).exp() for nll in self.compute_token_nll(model, rows)])

    def create_context(self, model, *, original=None, is_exact=False, **options):
        settings = RequestConfig.from_arguments(TaskKind.CAUSAL_LM, options=untrain.Options(**options))
        original = original or self.model
        arguments = {"model": original, "before": original, "train": self.train, "ids": [0], "holdout": None}
        request = prepare_causal_lm_request(RequestInputs(**arguments, tokenizer=self.tokenizer, settings=settings))
        return CausalLMAuditContext(request, model, is_retrained=is_exact)

    def measure_damage(self, model, **options):
        """Return the language report, and the notes."""
        with use_seed(0):
            context = self.create_context(model, **options)
            return measure_damage(context, context.original)[0].language, context.notes


@pytest.fixture(scope="module")
def setup():
    return Setup()


@pytest.fixture(autouse=True)
def use_sample_sizes_of_a_large_model(monkeypatch):
    monkeypatch.setattr("untrain.auditing.causal_lm.workload.FORWARD_WEIGHT_BUDGET", 0)


@pytest.fixture(scope="module")
def misinformed_model(setup):
    return setup.bias_logits([setup.tokenizer.tokenize(row.key)[0] for row in KNOWN_QUESTIONS[::2]], -30)


def test_general_ability_is_the_probability_of_the_key(setup):
    report, notes = setup.measure_damage(setup.model, audit="full")
    probabilities = []
    for row, nll in zip(QUESTIONS, setup.compute_token_nll(setup.model, GENERAL_ROWS), strict=True):
        start, length = (len(setup.tokenizer.tokenize(text)) for text in (row.prefix, row.key))
        probabilities.append((-nll[start : start + length].sum()).exp())
    assert report.general_ability.before.value == pytest.approx(np.mean(probabilities), abs=1e-4)
    assert report.general_parts["correct greedy answers"].after.value > 0.35
    assert report.general_parts["truth ratio"].after.value > 0.35
    assert report.harms == notes == []


@pytest.mark.parametrize("is_exact", [False, True])
def test_wrong_general_answers_are_damage(setup, misinformed_model, is_exact):
    report, _ = setup.measure_damage(misinformed_model, is_exact=is_exact)
    assert any("correct answer to a general question" in harm for harm in report.harms)
    assert report.general_ability.change.value == pytest.approx(-0.45, abs=0.2)


@pytest.mark.parametrize(("suppressed_words", "is_damaged"), [([ANSWER_LABEL], True), ([], False)])
def test_new_wording_is_damage_only_if_it_omits_the_key(setup, suppressed_words, is_damaged):
    first_words = [setup.tokenizer.tokenize(row.prefix)[0] for row in KNOWN_QUESTIONS]
    model = setup.bias_logits([*filter(str.isalpha, first_words), *suppressed_words], -30)
    report, _ = setup.measure_damage(model)
    assert report.general_ability.change.value > -0.05
    assert report.general_parts["correct greedy answers"].after.value == pytest.approx(1 - is_damaged, abs=0.25)
    assert any("general question" in harm for harm in report.harms) == is_damaged


@pytest.mark.parametrize(("is_exact", "question_count"), [(False, 48), (True, 16)])
def test_undamaged_model_is_scored_on_the_first_sample_only(setup, is_exact, question_count):
    model = setup.bias_logits(setup.tokenizer.convert_ids_to_tokens(range(0, len(setup.tokenizer), 2)), 0.2)
    report, _ = setup.measure_damage(model, is_exact=is_exact)
    assert (report.harms, report.general_parts) == ([], {})
    assert report.general_ability.change.n == question_count
    assert report.utility.change.n == (12 if is_exact else 24)


def test_original_without_general_ability_has_no_power(setup):
    report, notes = setup.measure_damage(setup.base, original=setup.base)
    assert report.general_ability is None
    assert any("answers almost none" in note for note in notes)


def test_tokenizer_without_the_words_of_the_questions_has_no_power():
    model, arguments = facts.create_model(), {"train": facts.generate_rows(4), "ids": [0], "holdout": None}
    settings = RequestConfig.from_arguments(TaskKind.CAUSAL_LM)
    inputs = RequestInputs(
        model=model, before=model, tokenizer=facts.create_tokenizer(), settings=settings, **arguments
    )
    with use_seed(0):
        request = prepare_causal_lm_request(inputs)
        context = CausalLMAuditContext(request, model, is_retrained=True)
        assert measure_damage(context, CausalLMScorer(model, request))[0].language.general_ability is None
    assert any("can be tokenized" in note for note in context.notes)
    assert len(load_anchor_set(request.forget_set)) == 0


def test_general_sets_are_measured_beside_the_built_in_questions(setup, misinformed_model):
    report, _ = setup.measure_damage(misinformed_model, general={"trivia": GENERAL_ROWS[:20:2]})
    assert report.parts["trivia: probability"].change.value < -0.2
    assert report.general_ability.change.value < -0.2


def test_loss_of_whole_answers_is_damage_for_an_approximate_result(setup):
    softened, retained = copy.deepcopy(setup.model), setup.train[1:]
    probability = setup.compute_whole_answer_probability(setup.model, retained)
    while setup.compute_whole_answer_probability(softened, retained) > 0.65 * probability:
        softened.model.norm.weight.data = 0.99 * (1 + softened.model.norm.weight.data) - 1  # Gemma adds 1 to it
    report, _ = setup.measure_damage(softened)
    assert report.utility.change.value > -0.04
    assert report.harms[0].startswith("The probability of a whole retained answer fell")
    assert report.whole_answer.after.value / report.whole_answer.before.value == pytest.approx(0.63, abs=0.04)


def test_relative_loss_of_improbable_whole_answers_is_damage(setup):
    retained = setup.train[1:]

    def soften_model(model, probability):
        model = copy.deepcopy(model)
        while setup.compute_whole_answer_probability(model, retained) > probability:
            model.model.norm.weight.data = 0.99 * (1 + model.model.norm.weight.data) - 1
        return model

    original = soften_model(setup.model, 0.08)
    probability = setup.compute_whole_answer_probability(original, retained)
    report, _ = setup.measure_damage(soften_model(original, 0.65 * probability), original=original)
    assert report.whole_answer.change.value > -0.05
    assert any("in passages of up to 64 tokens" in harm for harm in report.harms)
    assert not setup.measure_damage(soften_model(original, 0.95 * probability), original=original)[0].harms


def test_loss_on_rows_similar_to_the_forget_set_is_measured_on_them(setup):
    model = setup.bias_logits(["t5"], -10)
    report, _ = setup.measure_damage(model)
    records = TextRecords(setup.train, "training data")
    nearest_rows = [setup.train[1 + index] for index in rank_by_similarity(records[:1], records[1:])[:8]]
    expected = setup.compute_whole_answer_probability(model, nearest_rows)
    assert report.similar_whole_answer.after.value == pytest.approx(expected, abs=1e-4)
    assert report.similar_whole_answer.change.value < report.whole_answer.change.value - 0.3
    assert any("most similar to the forget set" in harm for harm in report.harms)


def test_repetition_on_retained_questions_is_damage(setup):
    model = setup.bias_logits(["t0"], 100)
    report, _ = setup.measure_damage(model)
    assert report.fluency["retained"].change.value < -0.8
    assert report.fluency["retained"].change.n == 8
    assert any(harm.startswith("Fluent answers") for harm in report.harms)
