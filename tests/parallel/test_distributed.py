"""Saving on rank 0. The ranks communicate only through a store, so one process can simulate both."""

from datetime import timedelta

import pytest
from torch.distributed import HashStore

import untrain
from untrain.parallel import distributed


@pytest.fixture
def contexts(monkeypatch):
    monkeypatch.setattr(distributed, "RENDEZVOUS_TIMEOUT", timedelta(milliseconds=50))
    store = HashStore()
    return [distributed.DistributedContext(rank, 2, store=store) for rank in (0, 1)]


def test_save_on_rank_zero_alone_does_not_desynchronize_later_saves(contexts):
    written = []
    contexts[0].save_on_rank_zero("draft", lambda: written.append("draft"))
    for context in contexts:
        context.save_on_rank_zero("out", lambda: written.append("out"))
    assert written == ["draft", "out"]


def test_save_fails_for_a_directory_that_rank_zero_did_not_write(contexts):
    contexts[0].save_on_rank_zero("out-0", lambda: None)
    with pytest.raises(untrain.UntrainError, match="the same path"):
        contexts[1].save_on_rank_zero("out-1", lambda: None)
