"""Detection of the tensors on which a module's outputs do not depend."""

import re
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from untrain.utils.seeding import use_seed


def find_unused_tensors(module: nn.Module, names: Iterable[str], compute_outputs: Callable[[], Tensor]) -> list[str]:
    """Return those of `names` on which `compute_outputs()` does not depend, so that no audit of it can see them.

    One backward pass identifies most of the used tensors. The others are overwritten and restored in groups, by
    bisection. `module` must be a private copy, in eval mode. Extra state cannot be overwritten, and counts as unused.
    """
    live = dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))
    names = list(names)
    testable = [name for name in names if name in live]
    used = _find_tensors_with_gradient(module, testable, compute_outputs)
    remaining = [name for name in testable if name not in used]

    generator = torch.Generator().manual_seed(0)

    def affects_outputs(group: list[str], expected: Tensor) -> bool:
        saved = [(live[name], live[name].data) for name in group]
        try:
            for tensor, values in saved:
                tensor.data = _perturb(values, generator)
            return not torch.allclose(_compute_seeded(compute_outputs), expected, rtol=1e-4, atol=1e-5)
        except Exception:  # such as an index that is now out of range
            return True
        finally:
            for tensor, values in saved:
                tensor.data = values

    def find_used(group: list[str], expected: Tensor) -> list[str]:
        if not affects_outputs(group, expected):
            return []
        half = len(group) // 2
        return find_used(group[:half], expected) + find_used(group[half:], expected) if half else group

    if remaining:
        used.update(find_used(remaining, _compute_seeded(compute_outputs)))
    return [name for name in names if name not in used]


def _find_tensors_with_gradient(module: nn.Module, names: list[str], compute_outputs: Callable[[], Tensor]) -> set[str]:
    """Return the parameters with a non-zero gradient, and the running statistics of their normalization layers."""
    parameters = dict(module.named_parameters(remove_duplicate=False))
    affine_names = {name: re.sub(r"running_(mean|var)$", "weight", name) for name in names}
    weights = {name: parameters[key] for name, key in affine_names.items() if key in parameters}
    weights = {name: weight for name, weight in weights.items() if weight.is_floating_point()}
    if not weights:
        return set()
    frozen = [weight for weight in weights.values() if not weight.requires_grad]
    try:
        with use_seed(0), torch.enable_grad():
            for weight in frozen:
                weight.requires_grad_()
            outputs = compute_outputs()
            signs = torch.randn_like(outputs)
            gradients = torch.autograd.grad(outputs, list(weights.values()), signs, allow_unused=True)
    except RuntimeError:  # the outputs are not differentiable, so bisection decides
        return set()
    finally:
        for weight in frozen:
            weight.requires_grad_(False)
    pairs = zip(weights, gradients, strict=True)
    return {name for name, gradient in pairs if gradient is not None and bool(gradient.to_dense().any())}


def _compute_seeded(compute_outputs: Callable[[], Tensor]) -> Tensor:
    with use_seed(0), torch.no_grad():
        return compute_outputs()


def _perturb(values: Tensor, generator: torch.Generator) -> Tensor:
    """Return other values of the same type. Positive values, such as variances, stay positive."""
    if not (values.is_floating_point() or values.is_complex()):
        return values.flatten().roll(1).view_as(values) if values.layout is torch.strided else values * 0
    if values.layout is not torch.strided:
        return values * 2
    noise = torch.rand(values.shape, generator=generator).to(values)
    return values * (0.5 + noise) + noise * values.abs().mean().nan_to_num(posinf=1.0).clamp_min(0.1)
