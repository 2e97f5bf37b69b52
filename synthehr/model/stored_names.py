"""Store a module's tensor in weight files under a key that differs from its attribute's name."""

from collections.abc import Mapping
from functools import partial

from torch import Tensor, nn


def store_as(module: nn.Module, **stored_names: str) -> None:
    """Make `state_dict` write, and `load_state_dict` read, these parameters or buffers under their stored names.

    Each keyword is an attribute of `module`. This also holds when the module is copied, or is part of a larger one.
    """
    attribute_names = {stored: attribute for attribute, stored in stored_names.items()}
    module.register_state_dict_post_hook(partial(_rename_keys, stored_names))
    module.register_load_state_dict_pre_hook(partial(_rename_keys, attribute_names))


def _rename_keys(
    new_names: Mapping[str, str], _module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object
) -> None:
    """Rename one module's keys in a state dict, in place. `prefix` is the module's path within the whole model."""
    for old, new in new_names.items():
        if prefix + old in state:
            state[prefix + new] = state.pop(prefix + old)
