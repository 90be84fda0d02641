"""Machine unlearning: remove training data from a model, audit the removal, and measure the utility lost."""

import random
from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from untrain import methods as methods
    from untrain.auditing.api import audit as audit
    from untrain.auditing.base import AuditCheck as AuditCheck
    from untrain.auditing.custom_checks import CheckContext as CheckContext
    from untrain.auditing.decision import CheckOutcomes as CheckOutcomes
    from untrain.data.schema import Schema as Schema
    from untrain.diagnostics.api import diagnose as diagnose
    from untrain.diagnostics.improvement import improve as improve
    from untrain.errors import DivergedError as DivergedError
    from untrain.errors import InputError as InputError
    from untrain.errors import UntrainError as UntrainError
    from untrain.errors import UntrainWarning as UntrainWarning
    from untrain.evaluation.api import evaluate as evaluate
    from untrain.evaluation.comparison import compare as compare
    from untrain.evaluation.label_review import correct as correct
    from untrain.evaluation.slices import find_slices as find_slices
    from untrain.evaluation.splitting import split as split
    from untrain.generation.api import sample as sample
    from untrain.generation.client import Server as Server
    from untrain.generation.logits import AdaptiveTemperature as AdaptiveTemperature
    from untrain.integrations.lightning import record_lightning as record_lightning
    from untrain.integrations.transformers import record_trainer as record_trainer
    from untrain.kinds.estimator.files import load_estimator as load_estimator
    from untrain.leakage.api import measure_leakage as measure_leakage
    from untrain.leakage.classifier_scorer import TextClassifier as TextClassifier
    from untrain.leakage.judging.scorer import Judge as Judge
    from untrain.leakage.probe_file import write_probes as write_probes
    from untrain.ledger.api import record as record
    from untrain.ledger.reader import Ledger as Ledger
    from untrain.models.training_config import Training as Training
    from untrain.parallel.ray import on_ray as on_ray
    from untrain.provenance.key_export import export_public_key as export_public_key
    from untrain.provenance.loading import load as load
    from untrain.provenance.purging import purge as purge
    from untrain.queueing.api import run_queue as run_queue
    from untrain.queueing.status import get_queue_status as get_queue_status
    from untrain.results.audit import Verdict as Verdict
    from untrain.stats.bounds import leakage_bounds as leakage_bounds
    from untrain.tables.readers import read_table as read_table
    from untrain.tasks.options import Options as Options
    from untrain.unlearning.api import forget as forget
    from untrain.unlearning.comparison import compare_methods as compare_methods
    from untrain.unlearning.sharding import load_shards as load_shards
    from untrain.unlearning.sharding import train_shards as train_shards
    from untrain.unlearning.verification import verify as verify
    from untrain.valuation.api import value as value
    from untrain.valuation.influence import embed as embed
    from untrain.valuation.influence import influence as influence
    from untrain.valuation.inputs import Features as Features
    from untrain.valuation.semivalues import Sampling as Sampling

# Names load on first use, so that `import untrain` does not import torch.
_MODULE_BY_NAME = {
    "AdaptiveTemperature": "generation.logits",
    "AuditCheck": "auditing.base",
    "CheckContext": "auditing.custom_checks",
    "CheckOutcomes": "auditing.decision",
    "DivergedError": "errors",
    "Features": "valuation.inputs",
    "InputError": "errors",
    "Judge": "leakage.judging.scorer",
    "Ledger": "ledger.reader",
    "Options": "tasks.options",
    "Sampling": "valuation.semivalues",
    "Schema": "data.schema",
    "Server": "generation.client",
    "TextClassifier": "leakage.classifier_scorer",
    "Training": "models.training_config",
    "UntrainError": "errors",
    "UntrainWarning": "errors",
    "Verdict": "results.audit",
    "audit": "auditing.api",
    "compare": "evaluation.comparison",
    "compare_methods": "unlearning.comparison",
    "correct": "evaluation.label_review",
    "diagnose": "diagnostics.api",
    "embed": "valuation.influence",
    "evaluate": "evaluation.api",
    "export_public_key": "provenance.key_export",
    "find_slices": "evaluation.slices",
    "forget": "unlearning.api",
    "get_queue_status": "queueing.status",
    "improve": "diagnostics.improvement",
    "influence": "valuation.influence",
    "leakage_bounds": "stats.bounds",
    "load": "provenance.loading",
    "load_estimator": "kinds.estimator.files",
    "load_shards": "unlearning.sharding",
    "measure_leakage": "leakage.api",
    "on_ray": "parallel.ray",
    "purge": "provenance.purging",
    "read_table": "tables.readers",
    "record": "ledger.api",
    "record_lightning": "integrations.lightning",
    "record_trainer": "integrations.transformers",
    "run_queue": "queueing.api",
    "sample": "generation.api",
    "split": "evaluation.splitting",
    "train_shards": "unlearning.sharding",
    "value": "valuation.api",
    "verify": "unlearning.verification",
    "write_probes": "leakage.probe_file",
}


def _import_submodule(name: str) -> Any:
    """Import `untrain.<name>`, and preserve the global random state, from which importing rich.style draws.

    scikit-learn imports rich.style too, and a call may be the first to import scikit-learn.
    """
    state = random.getstate()
    import_module("rich.style")
    random.setstate(state)
    return import_module(f"untrain.{name}")


def __getattr__(name: str) -> Any:
    if name == "methods":
        return _import_submodule("methods")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'untrain' has no attribute {name!r}")
    if name in ("AdaptiveTemperature", "TextClassifier", "record_trainer"):
        import_module("untrain.errors").validate_llm_extra()
    return getattr(_import_submodule(_MODULE_BY_NAME[name]), name)


def __dir__() -> list[str]:
    return sorted([*_MODULE_BY_NAME, "methods", "__version__"])
