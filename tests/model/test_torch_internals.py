import re
from pathlib import Path

from synthehr import torch_internals

PRIVATE_TORCH_NAME = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|from torch\S* import .*\b_[a-zA-Z]")


def test_only_one_module_uses_the_private_interfaces_of_torch():
    module = Path(torch_internals.__file__)
    users = [path for path in module.parent.rglob("*.py") if PRIVATE_TORCH_NAME.search(path.read_text("utf-8"))]
    assert users == [module]
