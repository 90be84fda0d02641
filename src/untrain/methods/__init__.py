"""Unlearning methods. Pass one to `untrain.forget` by name, or as an object with its settings."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from untrain.errors import InputError, format_values, validate_llm_extra
from untrain.methods.base import Job as Job
from untrain.methods.base import Method as Method
from untrain.methods.base import Outcome as Outcome

if TYPE_CHECKING:
    from untrain.methods.approximate import Approximate as Approximate
    from untrain.methods.approximate import Auto as Auto
    from untrain.methods.baselines import SISA as SISA
    from untrain.methods.baselines import Finetune as Finetune
    from untrain.methods.baselines import Relabel as Relabel
    from untrain.methods.baselines import Restart as Restart
    from untrain.methods.baselines import Retrain as Retrain
    from untrain.methods.causal_lm.gradient import Entropy as Entropy
    from untrain.methods.causal_lm.gradient import GradientMethod as GradientMethod
    from untrain.methods.causal_lm.losses import GA as GA
    from untrain.methods.causal_lm.losses import GD as GD
    from untrain.methods.causal_lm.losses import NPO as NPO
    from untrain.methods.causal_lm.losses import RMU as RMU
    from untrain.methods.causal_lm.losses import UNDIAL as UNDIAL
    from untrain.methods.causal_lm.losses import SimNPO as SimNPO
    from untrain.methods.causal_lm.preference import DPO as DPO
    from untrain.methods.causal_lm.preference import AltPO as AltPO
    from untrain.methods.causal_lm.rep_select import RepSelect as RepSelect
    from untrain.methods.ledger_based import Amnesiac as Amnesiac
    from untrain.methods.ledger_based import Rewind as Rewind
    from untrain.methods.published import SSD as SSD
    from untrain.methods.published import NegGradPlus as NegGradPlus
    from untrain.methods.published import SalUn as SalUn
    from untrain.methods.published import Scrub as Scrub

# The classes are imported on first use, since those for language models need the llm extra.
METHODS = {
    "auto": "approximate.Auto",
    "retrain": "baselines.Retrain",
    "approximate": "approximate.Approximate",
    "finetune": "baselines.Finetune",
    "relabel": "baselines.Relabel",
    "amnesiac": "ledger_based.Amnesiac",
    "restart": "baselines.Restart",
    "neggrad+": "published.NegGradPlus",
    "scrub": "published.Scrub",
    "salun": "published.SalUn",
    "ssd": "published.SSD",
    "rewind": "ledger_based.Rewind",
    "sisa": "baselines.SISA",
    "ga": "causal_lm.losses.GA",
    "gd": "causal_lm.losses.GD",
    "npo": "causal_lm.losses.NPO",
    "simnpo": "causal_lm.losses.SimNPO",
    "dpo": "causal_lm.preference.DPO",
    "rmu": "causal_lm.losses.RMU",
    "undial": "causal_lm.losses.UNDIAL",
    "altpo": "causal_lm.preference.AltPO",
    "repselect": "causal_lm.rep_select.RepSelect",
}
EXACT_METHODS = ("retrain", "sisa")
SHARED_METHODS = ("auto", "retrain", "approximate")
CAUSAL_LM_METHODS = (*SHARED_METHODS, *(name for name, path in METHODS.items() if path.startswith("causal_lm.")))
CLASSIFIER_METHODS = (*SHARED_METHODS, *(name for name in METHODS if name not in CAUSAL_LM_METHODS))

_CLASS_PATHS = {
    path.rpartition(".")[2]: path
    for path in (*METHODS.values(), "causal_lm.gradient.Entropy", "causal_lm.gradient.GradientMethod")
}


def _import_class(path: str) -> Any:
    module, _, name = path.rpartition(".")
    if module.startswith("causal_lm."):
        validate_llm_extra()
    return getattr(import_module(f"{__name__}.{module}"), name)


def __getattr__(name: str) -> Any:
    if name not in _CLASS_PATHS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _import_class(_CLASS_PATHS[name])


def __dir__() -> list[str]:
    return [*_CLASS_PATHS, "Job", "Method", "Outcome"]


def resolve_method(method: object) -> Method:
    if isinstance(method, str) and method in METHODS:
        method = _import_class(METHODS[method])()
    if not isinstance(method, Method) or isinstance(method, type):
        raise InputError(
            f"Unknown method {method!r}. Pass one of {format_values(METHODS, len(METHODS))}, "
            "or an object such as Finetune(rate=0.01)."
        )
    if method.exact and type(method) not in (_import_class(METHODS[name]) for name in EXACT_METHODS):
        raise InputError(
            f"The method {method.name} says that it is exact, which would let it pass without an audit. Only "
            f"{format_values(EXACT_METHODS)} can be. Set `exact = False`, or pass your training as `fit` to retrain."
        )
    return method
