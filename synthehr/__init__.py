"""Audited synthetic patient cohorts from MEDS records.

`__init__.pyi` lists the public names. Each is imported on first use, so that the command line starts at once and an
audit never loads torch.
"""

import os

import lazy_loader

# The threads of torch and scikit-learn spin for milliseconds while they wait for each other. If another program takes
# one core, that makes small steps a hundred times slower. This is read when they load.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
