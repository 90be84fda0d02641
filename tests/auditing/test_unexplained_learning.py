"""A model that learned from other data than `train` is detected, and an honestly trained one is not."""

import copy
import json
from dataclasses import replace

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import facts
import support
import untrain
from imbalance import create_request
from untrain.auditing.unexplained_learning.detection import find_unexplained_learning, read_original_training
from untrain.auditing.unexplained_learning.embeddings import find_trained_rows
from untrain.auditing.unexplained_learning.training_log import TrainingLog, read_training_log
from untrain.ledger.reader import Ledger
from untrain.models.loading import from_pretrained
from untrain.results.audit import Verdict
from untrain.results.receipt import PreviousRequest, RecordDigest
from untrain.tasks.base import RequestInputs
from untrain.tasks.causal_lm.request import prepare_causal_lm_request
from untrain.tasks.options import RequestConfig, TaskKind
from untrain.utils.seeding import use_seed

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")

ROWS = facts.generate_rows(228)
TRAIN_ROWS, OTHER_ROWS = ROWS[:64], ROWS[64:128]
VOCABULARY_SIZE = 2000


def find_findings(request, retrained=None, ledger=None):
    with use_seed(0):
        return find_unexplained_learning(request, retrained, ledger)


def add_deleted_rows(request, row_count):
    """Return `request` as it is after an earlier request whose rows were deleted from the training data."""
    records = [RecordDigest(str(index), str(index), False) for index in range(row_count)]
    link = PreviousRequest("", Verdict.INCONCLUSIVE, "approximate", "", "", False, None, records, {})
    return replace(request, split=replace(request.split, history=replace(request.split.history, chain=[link])))


def create_language_request(model, rows, base=None):
    settings, tokenizer = RequestConfig.from_arguments(TaskKind.CAUSAL_LM), facts.create_tokenizer()
    with use_seed(0):
        return prepare_causal_lm_request(
            RequestInputs(model, rows, [0], settings, before=model, base=base, tokenizer=tokenizer)
        )


@pytest.fixture(scope="module")
def base():
    return facts.finetune_copy(facts.create_model(), ROWS[-100:], 3)


@pytest.fixture(scope="module")
def honest(base):
    return facts.finetune_copy(base, TRAIN_ROWS, 40)


@pytest.fixture(scope="module")
def mixed(base):
    return facts.finetune_copy(base, TRAIN_ROWS + OTHER_ROWS, 40)


def run_trainer(model, rows, output_directory, callbacks=(), **settings):
    dataset = [{"input_ids": ids, "labels": ids} for ids in facts.encode_rows(rows)[0]]
    defaults = {"per_device_train_batch_size": 8, "num_train_epochs": 2, "save_strategy": "no", "use_cpu": True}
    arguments = transformers.TrainingArguments(output_directory, report_to=[], disable_tqdm=True, **defaults | settings)
    with use_seed(0):
        trainer = transformers.Trainer(model, arguments, train_dataset=dataset, callbacks=list(callbacks))
        trainer.train()
    trainer.save_model()
    return trainer


def load_model(directory):
    return from_pretrained(str(directory), "AutoModelForCausalLM", None, "cpu")[0]


class StopEarly(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step >= 3


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"gradient_accumulation_steps": 3},
        {"max_steps": 5},
        {"num_train_epochs": 1.5, "dataloader_drop_last": True},
        {"num_train_epochs": 50, "callbacks": [StopEarly()]},
    ],
)
def test_log_of_trainer_shows_a_sample_and_accepts_all_rows(base, tmp_path, settings):
    trainer = run_trainer(copy.deepcopy(base), ROWS[:70], tmp_path, **settings)
    trainer.save_state()
    model = load_model(tmp_path)
    request = create_language_request(model, ROWS[:70])
    assert find_findings(request) == []
    training = read_original_training(request, None)
    assert (training.epochs, training.seconds) == (trainer.state.epoch, trainer.state.log_history[-1]["train_runtime"])
    sample = create_language_request(model, ROWS[:35])
    (finding,) = find_findings(sample)
    assert "`train` has 35 rows" in finding
    assert find_findings(add_deleted_rows(sample, 35)) == []


@pytest.mark.parametrize("has_adapter", [False, True])
def test_log_is_read_from_the_checkpoint_with_the_same_weights(base, tmp_path, has_adapter):
    base.save_pretrained(tmp_path / "base")
    model = load_model(tmp_path / "base")
    if has_adapter:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    trainer = run_trainer(model, TRAIN_ROWS, tmp_path / "run", save_strategy="epoch")
    assert read_training_log(load_model(tmp_path / "run")).epochs == 2
    trainer._load_from_checkpoint(str(tmp_path / "run" / "checkpoint-8"))
    trainer.save_model()
    log = read_training_log(load_model(tmp_path / "run"))
    assert (log.epochs, log.seconds, log.example_count_range) == (1, None, (56, 64))


def test_log_of_the_base_model_is_not_attributed_to_its_fine_tuning(base, tmp_path):
    base.save_pretrained(tmp_path)
    (tmp_path / "trainer_state.json").write_text(json.dumps({"log_history": [{"rewards/margins": 0.4}]}))
    (finding,) = find_findings(create_language_request(load_model(tmp_path), TRAIN_ROWS))
    assert "preference tuning" in finding
    assert read_training_log(load_model(tmp_path).bfloat16()) is not None
    assert read_training_log(facts.finetune_copy(load_model(tmp_path), TRAIN_ROWS, 1)) is None
    assert read_training_log(peft.get_peft_model(load_model(tmp_path), peft.LoraConfig())) is None
    (tmp_path / "trainer_state.json").write_text("{")
    assert read_training_log(load_model(tmp_path)) is None


@pytest.mark.parametrize(
    "changes",
    [{"epoch": None}, {"epoch": 0}, {"global_step": "9"}, {"train_batch_size": [8]}, {"num_train_epochs": 2**63 - 1}],
)
def test_incomplete_or_streamed_log_implies_no_row_count(changes):
    state = {"epoch": 1.0, "global_step": 9, "train_batch_size": 8, "log_history": [None]}
    assert TrainingLog(state).example_count_range == (64, 72)
    assert TrainingLog(state | changes).example_count_range is None


def test_row_count_of_several_processes_follows_from_the_speed():
    summary = {"train_runtime": 60.0, "train_samples_per_second": 50.0, "train_steps_per_second": 1.6}
    state = {"epoch": 3.0, "global_step": 96, "max_steps": 96, "train_batch_size": 8}  # 4 processes, 1,000 rows
    assert TrainingLog(state).example_count_range == (248, 256)
    low, high = TrainingLog(state | {"log_history": [summary]}).example_count_range
    assert 960 < low <= 1000 <= high
    assert TrainingLog(state | {"log_history": [summary]}).seconds == 60
    assert TrainingLog(state | {"log_history": [summary | {"train_runtime": 20.0}]}).seconds is None  # resumed


def test_ledger_shows_a_sample_and_gives_the_epochs(tmp_path):
    inputs, labels = support.create_blobs(200, 0)
    with use_seed(0):
        model = support.train_with_ledger(support.create_mlp(), TensorDataset(inputs, labels), tmp_path / "run", [])
    ledger = Ledger(tmp_path / "run")
    full, sample = (create_request(model, TensorDataset(inputs[:n], labels[:n]), [0], None) for n in (200, 100))
    assert find_findings(full, ledger=ledger) == []
    assert "200 training records" in find_findings(sample, ledger=ledger)[0]
    assert read_original_training(full, ledger).epochs == 3
    assert read_original_training(full, None) is None


def test_absent_class_counts_only_if_it_was_trained():
    inputs, labels = support.create_blobs(800, 0)
    train = TensorDataset(inputs[labels != 2], labels[labels != 2])
    with use_seed(0):
        spare, trained = (support.fit(rows, 0, epochs=10) for rows in (train, TensorDataset(inputs, labels)))
        tuned = support.train_in_place(copy.deepcopy(trained), *train.tensors, 1, 1e-4)
    assert find_findings(create_request(spare, train, [0], None)) == []
    assert find_findings(create_request(tuned, train, [0], None, base=trained)) == []
    request = create_request(trained, train, [0], None)
    assert "has no row (2)" in find_findings(request)[0]
    assert find_findings(add_deleted_rows(request, int((labels == 2).sum()))) == []

    automatic = untrain.forget(trained, train, [0])
    assert automatic.result.method.name == "approximate"
    assert "has no row (2)" in automatic.result.inexact_reason
    assert (automatic.model(inputs[labels == 2]).argmax(1) == 2).float().mean() < 0.5  # the reset dropped the class
    assert automatic.damage.damaged
    assert not any("--method retrain" in step for step in automatic.audit.next_steps)
    explicit = untrain.forget(trained, train, [0], method="retrain")
    assert explicit.damage.damaged
    assert explicit.damage.unexplained_learning == [automatic.result.inexact_reason]


class TokenClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY_SIZE, 64), nn.Linear(64, 2)

    def forward(self, tokens):
        return self.head(self.embedding(tokens).mean(1))


def train_token_classifier(optimizer_class, **settings):
    with use_seed(0):
        tokens, base = torch.randint(VOCABULARY_SIZE, (200, 5)), TokenClassifier()
        train, model = TensorDataset(tokens, tokens[:, 0] % 2), copy.deepcopy(base)
        support.train_epochs(model, optimizer_class(model.parameters(), **settings), DataLoader(train, 20), 3)
    return base, model, train


@pytest.mark.parametrize("learning_rate", [1e-3, 1e-2, 1e-1])
def test_l2_penalty_under_adam_is_not_training(learning_rate):
    base, model, train = train_token_classifier(torch.optim.Adam, lr=learning_rate, weight_decay=1e-4)
    assert find_findings(create_request(model, train, [0], None, base=base)) == []


@pytest.mark.parametrize(
    ("optimizer_class", "settings", "dtype"),
    [
        (torch.optim.AdamW, {"lr": 1e-2, "weight_decay": 0.1}, torch.float32),
        (torch.optim.AdamW, {"lr": 1e-2}, torch.bfloat16),
        (torch.optim.SGD, {"lr": 0.3, "momentum": 0.9, "weight_decay": 1e-3}, torch.float32),
    ],
)
def test_embeddings_of_absent_tokens_show_a_sample(optimizer_class, settings, dtype):
    base, model, train = train_token_classifier(optimizer_class, **settings)
    tokens = train.tensors[0]
    model.to(dtype)
    assert find_findings(create_request(model, train, [0], None, base=base)) == []
    sample = create_request(model, TensorDataset(*train[:100]), [0], None, base=base)
    (finding,) = find_findings(sample)
    assert "never occur in `train`" in finding
    assert find_findings(add_deleted_rows(sample, 100)) == []
    if dtype is torch.float32:
        absent_count = int(finding.partition(" never")[0].split()[-1])
        assert absent_count == pytest.approx(len(tokens.unique()) - len(tokens[:100].unique()), rel=0.05)


@pytest.mark.parametrize("is_tied", [False, True])
def test_noise_on_every_embedding_is_not_training(is_tied):
    with use_seed(0):
        base, token_counts = torch.randn(VOCABULARY_SIZE, 64), torch.randint(2, (VOCABULARY_SIZE,))
        for weight in (base + 0.01 * torch.randn_like(base), base.bfloat16(), base * 0.9):
            assert not find_trained_rows(weight, base, token_counts, is_tied=is_tied).any()


def test_tied_embeddings_move_against_the_drift_only_for_tokens_that_were_trained():
    with use_seed(0):
        base = facts.create_model(tie_word_embeddings=True, vocab_size=VOCABULARY_SIZE, initializer_range=0.02)
        model = facts.finetune_copy(base, TRAIN_ROWS, 10)
    weights = [module.get_input_embeddings().weight for module in (model, base)]
    token_counts, sample_counts = (
        facts.encode_rows(rows)[0].flatten().bincount(minlength=VOCABULARY_SIZE)
        for rows in (TRAIN_ROWS, TRAIN_ROWS[:8])
    )
    assert not find_trained_rows(*weights, token_counts, is_tied=True)[token_counts == 0].any()
    is_trained = find_trained_rows(*weights, sample_counts, is_tied=True)
    assert not is_trained[token_counts == 0].any()
    assert is_trained[(sample_counts == 0) & (token_counts > 0)].float().mean() > 0.25


def test_second_data_set_is_found_by_the_passages_that_the_model_recites(base, honest, mixed):
    retrained = facts.finetune_copy(base, TRAIN_ROWS[1:], 30, seed=1)
    assert find_findings(create_language_request(honest, TRAIN_ROWS, base), retrained) == []
    request = create_language_request(mixed, TRAIN_ROWS, base)
    (finding,) = find_findings(request, retrained)
    assert "recited a passage" in finding
    assert find_findings(add_deleted_rows(request, len(OTHER_ROWS)), retrained) == []
    assert find_findings(create_language_request(mixed, TRAIN_ROWS + OTHER_ROWS, base), retrained) == []


def test_passages_that_the_base_model_knew_are_explained(base, honest, mixed):
    tuned = facts.finetune_copy(mixed, TRAIN_ROWS + OTHER_ROWS, 1)
    assert find_findings(create_language_request(tuned, TRAIN_ROWS, mixed), honest) == []
    assert find_findings(create_language_request(tuned, TRAIN_ROWS, base), honest) != []
