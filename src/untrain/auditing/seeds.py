"""The audit's named seed streams. No draw depends on the order in which checks run or models are first used."""

from untrain.utils.seeding import derive_seed

_NAMED_STREAM = 2
# The seeds of `fit` identify cached models, so these numbers must not change.
_REFERENCE_STREAM, _POSITIVE_CONTROL_STREAM, _SHADOW_STREAM = 3, 4, 5


def derive_named_seed(seed: int, name: str) -> int:
    """Return the seed of the check or auxiliary model `name`."""
    return derive_seed(seed, _NAMED_STREAM, *name.encode())


def derive_reference_seed(seed: int, index: int) -> int:
    """Return the seed with which `fit` trains reference model `index`."""
    return derive_seed(seed, _REFERENCE_STREAM, index)


def derive_positive_control_seed(seed: int) -> int:
    return derive_seed(seed, _POSITIVE_CONTROL_STREAM)


def derive_shadow_seeds(seed: int, count: int) -> list[int]:
    """Return the seed of the membership masks, followed by those with which `fit` trains `count` shadow models."""
    return [derive_seed(seed, _SHADOW_STREAM, index) for index in range(count + 1)]
