"""The settings of `forget` and `audit`, and which of them each task supports."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Real
from os import PathLike
from typing import Any, ClassVar, Literal, Self

from torch import Tensor, nn

from untrain.data.schema import Schema
from untrain.errors import InputError, validate_integer, validate_seed
from untrain.models.training_config import Training
from untrain.utils.io import StrPath

# The fields of Options and Schema, and the parameters of `forget`, that only one of the two main kinds reads.
CAUSAL_LM_ARGUMENTS = frozenset(
    {"training", "template", "samples", "reference", "general", "columns", "entailment_model"}
)
CLASSIFIER_ARGUMENTS = frozenset(
    {"by", "class_weights", "loss", "shadows", "workers", "inversion_steps", "label", "inputs", "collate", "ledger"}
)
# Those that both read, and that a kind without approximate methods or attacks does not.
ATTACK_ARGUMENTS = frozenset({"references", "checks", "audit", "budget", "base"})


@dataclass(frozen=True)
class TaskKind:
    """A kind of model: its `name` in messages, and the arguments of `forget` that it would ignore."""

    CLASSIFIER: ClassVar["TaskKind"]
    CAUSAL_LM: ClassVar["TaskKind"]

    name: str
    unsupported_arguments: frozenset[str]
    default_max_damage: float = 0.02

    @classmethod
    def for_retraining(cls, name: str, supported: Iterable[str] = ()) -> Self:
        """Return a kind that is only retrained. It reads `label`, `inputs` and the `supported` arguments."""
        arguments = CAUSAL_LM_ARGUMENTS | CLASSIFIER_ARGUMENTS | ATTACK_ARGUMENTS
        return cls(name, arguments - {"label", "inputs", *supported})

    @property
    def with_article(self) -> str:
        return f"{'an' if self.name[0] in 'aeiou' else 'a'} {self.name}"

    def __str__(self) -> str:
        return self.name


TaskKind.CLASSIFIER = TaskKind("classifier", CAUSAL_LM_ARGUMENTS)
TaskKind.CAUSAL_LM = TaskKind("language model", CLASSIFIER_ARGUMENTS, default_max_damage=0.05)


@dataclass(frozen=True)
class Options:
    """Less common settings of `forget` and `audit`. Setting one that the model's task ignores raises `InputError`.

    Attributes:
        references: The number of reference models that `fit` trains on the retain set. At least 2.
        take_copies: Add the retain set's duplicates and near duplicates of forget records to the forget set.
        drop_overlap: Drop holdout records that are also in the training data, instead of raising an error.
        training: LoRA, precision, gradient checkpointing and batch sizes. Language models only.
        template: The prompt format of fine-tuning, such as "Q: {prompt}\\nA:". By default, the chat template or a
            common plain format, whichever gives the answers the lowest loss. Language models only.
        samples: The number of answers sampled for each forget question. By default from 4 to 64, and fewer for many
            questions. Language models only.
        reference: A model that was fine-tuned without the forget set, or its name or path, as the reference model.
            Language models only.
        general: Named sets of questions that count toward utility, such as world facts. Language models only.
        show_content: Store a few forget questions with the models' answers, or the images from model inversion.
        shadows: The number of shadow models that `fit` trains, each on half of the data, for online LiRA and the
            shadow-model attack: 0, or an even number from 4. Classifiers only.
        workers: The number of processes that run `fit`. By default up to 4, for a large enough model on the CPU.
            Classifiers only.
        cache: Cache a classifier's reference models and shadow scores, and keep a checkpoint during a long audit.
        inversion_steps: Steps of model inversion for a removed class; 0 disables it. By default the cost of one
            epoch, from 50 to 1,000. Classifiers only.
        by: Holdout columns, as names or as a dict of values. `max_damage` then also applies to each of their groups.
            Classifiers only.
        branch: Start a separate lineage from a model that a saved result has superseded.
        class_weights: The class weights of the training loss: a sequence, a tensor, a mapping by class index or
            name, or "balanced". By default they are estimated from the model. Classifiers only.
        loss: The training loss, as a function of `(logits, labels)`. Classifiers only.
        checks: Your own `AuditCheck` objects, which run after the built-in attacks.
        audit: "full" runs every attack even on an exact result, which by default gets forward passes only.
        entailment_model: The name or directory of an NLI model, such as "cross-encoder/nli-deberta-v3-xsmall", with
            which far more retained rows are found that state a forgotten fact in other words. Language models only.
    """

    references: int = 4
    take_copies: bool = False
    drop_overlap: bool = False
    training: Training = field(default_factory=Training)
    template: str | None = None
    samples: int | None = None
    reference: nn.Module | StrPath | None = None
    general: Mapping[str, Any] = field(default_factory=dict)
    show_content: bool = False
    shadows: int = 0
    workers: int | None = None
    cache: bool = True
    inversion_steps: int | None = None
    by: Any = None
    branch: bool = False
    class_weights: Any = None
    loss: Callable[[Tensor, Tensor], Tensor] | None = None
    checks: Sequence[Any] = ()
    audit: Literal["auto", "full"] = "auto"
    entailment_model: StrPath | None = None


def validate_task_arguments(task_kind: TaskKind, argument_names: Iterable[str]) -> None:
    """Raise InputError if the task would ignore any of `argument_names`."""
    for name in sorted(task_kind.unsupported_arguments.intersection(argument_names)):
        kinds = (kind for kind in (TaskKind.CLASSIFIER, TaskKind.CAUSAL_LM) if name not in kind.unsupported_arguments)
        readers = " and ".join(f"{kind}s" for kind in kinds)
        has_alternative = name == "by" and task_kind is TaskKind.CAUSAL_LM
        remedy = "Give sets of questions as `general`." if has_alternative else "Omit it."
        raise InputError(f"`{name}` is for {readers}, and would be ignored for {task_kind.with_article}. {remedy}")


def _list_non_default_fields(config: Options | Schema) -> list[str]:
    defaults = type(config)()
    values = ((entry.name, getattr(config, entry.name), getattr(defaults, entry.name)) for entry in fields(config))
    # A field whose default is None may hold a tensor or a table, for which != is elementwise.
    return [name for name, value, default in values if value is not None and (default is None or value != default)]


def validate_budget(budget: float | None) -> float | None:
    if budget is not None and not (isinstance(budget, Real) and 0 <= budget < math.inf):
        raise InputError(f"budget={budget!r} is not a number of passes over the training data. Give one such as 2.")
    return None if budget is None else float(budget)


@dataclass(frozen=True)
class RequestConfig:
    """The validated settings of a request, with defaults filled in."""

    tolerance: float
    max_damage: float
    seed: int
    schema: Schema
    options: Options

    @classmethod
    def from_arguments(
        cls,
        task_kind: TaskKind,
        *,
        tolerance: float = 0.1,
        max_damage: float | None = None,
        seed: int = 0,
        schema: Schema | None = None,
        options: Options | None = None,
    ) -> Self:
        schema, options = schema or Schema(), options or Options()
        validate_task_arguments(task_kind, [*_list_non_default_fields(schema), *_list_non_default_fields(options)])
        return cls(tolerance, task_kind.default_max_damage if max_damage is None else max_damage, seed, schema, options)

    def __post_init__(self) -> None:
        options = self.options
        if not (isinstance(self.tolerance, Real) and 0 < self.tolerance < 0.5):
            raise InputError(
                f"tolerance={self.tolerance!r} is not a valid AUC gap. Give one between 0 and 0.5, such as 0.1."
            )
        if not (isinstance(self.max_damage, Real) and 0 <= self.max_damage <= 1):
            raise InputError(
                f"max_damage={self.max_damage!r} is not a fraction of accuracy or utility. For 2 points, give 0.02."
            )
        validate_seed(self.seed)
        if options.class_weights is not None and options.loss is not None:
            raise InputError("`class_weights` and `loss` both define the training loss. Give only one of them.")
        if options.audit not in ("auto", "full"):
            raise InputError(f'audit={options.audit!r} is not a kind of audit. Give "auto" or "full".')
        if not isinstance(options.entailment_model, str | PathLike | None):
            raise InputError(
                f"`entailment_model` is a {type(options.entailment_model).__name__}. Give its name or directory."
            )
        if options.references < 2:
            raise InputError(f"references={options.references} cannot show how training runs vary. Give 2 or more.")
        for name, minimum in (("samples", 2), ("shadows", 0), ("workers", 1), ("inversion_steps", 0)):
            if (value := getattr(options, name)) is not None:
                validate_integer(name, value, minimum)
        if options.shadows % 2 or options.shadows == 2:
            raise InputError(
                f"shadows={options.shadows} cannot put each record in half of the shadow models, and in at least 2. "
                "Give 4, 6, 8 or more."
            )
