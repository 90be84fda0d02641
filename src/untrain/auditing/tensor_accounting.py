"""The source of each tensor of an audited model, for every task and every method (docs/audit.md)."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from untrain.auditing.decision import CheckOutcomes, create_veto
from untrain.errors import format_values
from untrain.models.constant_tensors import is_constant, is_data_independent
from untrain.models.tensor_sources import HALF_TYPES, add_aliases, find_untrained_tensors, has_equal_values
from untrain.models.weights import StateDict
from untrain.results.audit import CheckKind
from untrain.results.exactness import TensorSource
from untrain.results.unlearning import ResidualArtifact
from untrain.training.retraining.base import Retraining

TensorSources = dict[str, TensorSource]


@dataclass(frozen=True)
class TensorAccounting:
    """The `tensors` of `module`, and those of the same names in the `original` model and in `base`."""

    module: nn.Module
    tensors: StateDict
    original: StateDict
    base: StateDict

    def _attribute_tensors(self, get_source: Callable[[str, Tensor], TensorSource]) -> TensorSources:
        return {
            name: TensorSource.BASE if has_equal_values(tensor, self.base.get(name)) else get_source(name, tensor)
            for name, tensor in self.tensors.items()
        }

    def _is_unchanged(self, name: str) -> bool:
        return has_equal_values(self.tensors[name], self.original.get(name))

    def _is_untrained(self, name: str) -> bool:
        return bool(find_untrained_tensors(self.module, [name]))

    def attribute_approximate_model(self) -> TensorSources:
        """An approximate method starts from the original model, so a tensor that it changed derives from that too."""
        return self._attribute_tensors(
            lambda _, tensor: TensorSource.CONSTANT if is_data_independent(tensor) else TensorSource.CARRIED_OVER
        )

    def attribute_retrained_model(self, retraining: Retraining, *, is_original_retrained: bool) -> TensorSources:
        """Verify what the built-in training reports: a tensor that it replaced must differ from the original's.

        If `is_original_retrained`, the same training and seed may have produced that model, and so equal tensors.
        """
        claims = dict.fromkeys(add_aliases(self.module, retraining.initialized_names), TensorSource.INITIALIZATION)
        claims |= dict.fromkeys(add_aliases(self.module, retraining.trained_names), TensorSource.RETAIN_SET)

        def may_coincide(name: str, tensor: Tensor) -> bool:
            is_step_counter = tensor.numel() == 1 and not tensor.is_floating_point()
            # In half precision, two trainings can round a short vector of `base` to the same values.
            is_rounded = tensor.dtype in HALF_TYPES and tensor.ndim == 1 and name in self.base
            return is_original_retrained or is_step_counter or is_rounded or self._is_untrained(name)

        def get_source(name: str, tensor: Tensor) -> TensorSource:
            if name in claims and (not self._is_unchanged(name) or may_coincide(name, tensor)):
                return claims[name]
            return claims.get(name, TensorSource.CONSTANT) if is_data_independent(tensor) else TensorSource.CARRIED_OVER

        return self._attribute_tensors(get_source)

    def attribute_fitted_model(self, find_external: Callable[[StateDict], list[str]]) -> TensorSources:
        """Attribute a model from the user's training code, which may reproduce tensors of the original model.

        `find_external` returns the names of those given tensors that this code did not compute itself.
        """
        unexplained = {}

        def get_source(name: str, tensor: Tensor) -> TensorSource:
            if not self._is_unchanged(name):
                return TensorSource.RETAIN_SET
            if self._is_untrained(name):
                return TensorSource.INITIALIZATION
            if is_constant(tensor):
                return TensorSource.CONSTANT
            unexplained[name] = tensor
            return TensorSource.RETAIN_SET

        sources = self._attribute_tensors(get_source)
        return sources | dict.fromkeys(find_external(unexplained) if unexplained else (), TensorSource.CARRIED_OVER)


def list_carried_over_tensors(sources: Mapping[str, TensorSource]) -> list[str]:
    return [name for name, source in sources.items() if source is TensorSource.CARRIED_OVER]


def mark_as_contaminated(sources: TensorSources) -> TensorSources:
    """Return `sources` for a training that used the original model or the forget set, and not the retain set alone."""
    trained_names = (name for name, source in sources.items() if source is TensorSource.RETAIN_SET)
    return sources | dict.fromkeys(trained_names, TensorSource.CARRIED_OVER)


def create_tensor_veto(names: list[str]) -> CheckOutcomes:
    """Return a veto and an entry of `still_held_by` if there are `names` of tensors that may hold the forget set."""
    if not names:
        return CheckOutcomes()
    listed = format_values(names)
    finding = f"No check covers {listed}, which may be carried over from the original model and hold the forget set."
    remedy = (
        f"Reinitialize or delete {listed}, or rebuild the values from the retain set in `fit`. If they do not derive "
        "from the training data, pass the pretrained or untrained model that has them as `base` or --base."
    )
    artifact = ResidualArtifact(f"The new model, in the tensors {listed}", None)
    return CheckOutcomes([create_veto(CheckKind.CARRIED_TENSORS, finding, remedy)], residual_artifacts=[artifact])
