"""The veto on added tokens that spell out content of the forget set."""

import copy

import pytest

import facts
import untrain

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")


def forget_with_token(world, token, row_indices, *, is_base_resized=False):
    """Add `token` to the tokenizer and to the questions at `row_indices`, and remove row 0."""
    tokenizer, model, base = facts.create_tokenizer(), copy.deepcopy(world.model), copy.deepcopy(world.base)
    tokenizer.add_tokens([token])
    for module in (model, base) if is_base_resized else (model,):
        module.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    rows = [
        row | {"question": f"{row['question']} {token}"} if index in row_indices else row
        for index, row in enumerate(world.train[:16])
    ]
    arguments = world.build_arguments(model=model, base=base, tokenizer=tokenizer, train=rows, ids=[0])
    return untrain.forget(**arguments, method="retrain", max_damage=0.999)


@pytest.mark.parametrize(("token", "is_base_resized"), [("<KavoTiln>", False), ("KavoTiln", True)])
def test_token_of_the_forget_set_alone_rules_out_exact(world, tmp_path, token, is_base_resized):
    result = forget_with_token(world, token, [0], is_base_resized=is_base_resized)
    assert result.audit.verdict == "inconclusive"
    assert f"(id {len(facts.WORDS)})" in result.audit.reason
    assert any("tokenizer" in artifact.what for artifact in result.receipt.still_held_by)
    paths = result.save(tmp_path / "out").iterdir()
    assert [path.name for path in paths if b"KavoTiln" in path.read_bytes()] == ["tokenizer.json"]


def test_token_that_a_retained_row_outside_the_sample_has_is_kept(world, monkeypatch):
    monkeypatch.setattr(
        "untrain.tasks.causal_lm.request.sample_records",
        lambda records, indices, _: [records[index] for index in indices[:12]],
    )
    result = forget_with_token(world, "KavoTiln", [0, 15])
    assert result.audit.verdict == "exact", result.audit.reason
