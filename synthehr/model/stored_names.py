"""Store a module's tensors in weight files under keys that differ from the names of its attributes."""

from collections.abc import Mapping
from functools import partial

from torch import Tensor, nn


def store_as(module: nn.Module, **stored_names: str) -> None:
    """Make `state_dict` write, and `load_state_dict` read, these attributes of `module` under their stored names.

    Each keyword is a parameter, a buffer or a submodule. The names also hold for a copy of the module, and within any
    larger model that contains it.
    """
    attribute_names = {stored: attribute for attribute, stored in stored_names.items()}
    module.register_state_dict_post_hook(partial(_rename_keys, stored_names))
    module.register_load_state_dict_pre_hook(partial(_rename_keys, attribute_names))


def _rename_keys(
    new_names: Mapping[str, str], _module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object
) -> None:
    """Rename one module's attributes in the keys of a state dict, in place.

    `prefix` is the module's path within the whole model, such as "embedding.". torch calls this as a hook.
    """
    for key in [key for key in state if key.startswith(prefix)]:
        name, dot, rest = key.removeprefix(prefix).partition(".")
        if name in new_names:
            state[prefix + new_names[name] + dot + rest] = state.pop(key)
