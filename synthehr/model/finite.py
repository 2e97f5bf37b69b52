"""Detect the NaN or infinite weights that a diverged training leaves."""

from collections.abc import Iterable

from torch import Tensor, nn

from synthehr.errors import InputError


def all_finite(tensors: Iterable[Tensor]) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors)


def require_finite_weights(model: nn.Module, _incompatible_keys: object = None) -> None:
    """Raise if a model has NaN or infinite weights. The second argument lets it be a hook after `load_state_dict`."""
    if not all_finite(model.state_dict().values()):
        raise InputError("The model has NaN or infinite weights, because its training diverged; train a new one.")
