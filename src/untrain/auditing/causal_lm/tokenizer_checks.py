"""The added tokens that spell out content of the forget set. The tokenizer is saved with the model, unchanged."""

from untrain.auditing.causal_lm.context import CausalLMAuditContext
from untrain.auditing.decision import CheckOutcomes, create_veto
from untrain.errors import format_count, format_values
from untrain.models.tokenization import TokenizedDataset
from untrain.results.audit import CheckKind
from untrain.results.unlearning import ResidualArtifact
from untrain.tasks.causal_lm.request import CausalLMRequest


def _collect_token_ids(*sets: TokenizedDataset) -> set[int]:
    return {token_id for rows in sets for example in rows.flat_examples for token_id in example.tokens}


def _list_custom_tokens(request: CausalLMRequest) -> dict[int, str]:
    """Return the added tokens that `base` has no embedding for, and those that are words and not markup."""
    return {
        token_id: token.content.strip()
        for token_id, token in request.tokenizer.added_tokens_decoder.items()
        if token_id >= request.base_vocabulary_size > 0 or token.content.strip()[:1].isalnum()
    }


def _find_forget_set_tokens(request: CausalLMRequest) -> list[int]:
    """Return the ids of the custom tokens that occur in a removed row, and in no retained row."""
    token_ids = _collect_token_ids(request.forget_set, request.previous_forget_set)
    token_ids -= _collect_token_ids(request.retain_set)
    contents = {token_id: text for token_id, text in _list_custom_tokens(request).items() if token_id in token_ids}
    if contents and len(request.retain_set) < len(request.split.retain_indices):  # `retain_set` is a sample
        for row in (request.train[index] for index in request.split.retain_indices):
            row_text = "\n".join([row.answer, row.context_text, *row.extra_texts, *(t["content"] for t in row.turns)])
            contents = {token_id: text for token_id, text in contents.items() if text not in row_text}
    return sorted(contents)


def check_tokenizer(context: CausalLMAuditContext) -> CheckOutcomes:
    """The finding names token ids only, since their text is forgotten content."""
    if not (token_ids := _find_forget_set_tokens(context.request)):
        return CheckOutcomes()
    tokens = f"{format_count(len(token_ids), 'added token')} (id {format_values(token_ids)})"
    finding = f"The tokenizer is saved with the model, and has the text of {tokens} that only removed rows contain."
    remedy = "Replace the text of those tokens with placeholders in the tokenizer's files, and run the request again."
    artifact = ResidualArtifact(f"The new model's tokenizer, in {tokens}", None)
    return CheckOutcomes([create_veto(CheckKind.STORED_RECORDS, finding, remedy)], residual_artifacts=[artifact])
