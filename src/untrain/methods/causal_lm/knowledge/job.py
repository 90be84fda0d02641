"""The input of a method when there is no training data."""

from collections.abc import Sequence
from dataclasses import dataclass

from untrain.methods.causal_lm.base import CausalLMJob
from untrain.methods.causal_lm.knowledge.neighbors import Neighbors


@dataclass(frozen=True, kw_only=True)
class KnowledgeJob(CausalLMJob):
    """`subjects` has an entry for each of `forget_records`. `neighbors` are disjoint from the audit's."""

    subjects: Sequence[str]
    neighbors: Neighbors
