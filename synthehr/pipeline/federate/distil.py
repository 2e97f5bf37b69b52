"""`federate distil`: the coordinator trains the Global Generator on samples of the sites' packs."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from synthehr.errors import InputError
from synthehr.federate.synthesis.global_generator import read_site_labels, train_global_generator
from synthehr.generate.pack import GLOBAL_SITE, PackLabel, read_pack, write_pack
from synthehr.generate.settings import Training
from synthehr.messages import require_vacant
from synthehr.model.device import pick_device
from synthehr.timeline.shared_vocabulary import tokenizer_id
from synthehr.timeline.tokenizer import load_tokenizer

_MAX_SCALE = 100


def distil(
    packs: Sequence[str | Path],
    tokenizer: str | Path,
    out: str | Path,
    *,
    train_minutes: float | None = None,
    size: int | str | None = None,
    scale: float = 1.0,
    seed: int = 0,
    device: str = "auto",
) -> Path:
    """Write the Global Generator as a pack. Nothing is read but the packs and the shared tokenizer.

    `scale` synthetic patients are sampled for each real one. With no `size`, training continues from the largest
    site's weights.
    """
    validated = Training(size=size, train_minutes=train_minutes)  # refuses what `synthehr train` would
    minutes = validated.train_minutes
    if not 0 < scale <= _MAX_SCALE:
        raise InputError(f"--scale must be a number above 0, and at most {_MAX_SCALE}.")
    if not packs:
        raise InputError("Give at least one site's pack.")
    out = require_vacant(out, folder=True)
    shared = load_tokenizer(Path(tokenizer))
    torch_device = pick_device(device)

    labels = read_site_labels(packs, shared, tokenizer)
    generators = {label.site: read_pack(path, torch_device) for path, label in labels.items()}
    out.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".scratch-", dir=out.parent) as scratch:
        checkpoint = train_global_generator(generators, shared, minutes, Path(scratch), size, scale, seed)
    contributions = [contribution for label in labels.values() for contribution in label.contributions]
    write_pack(out, checkpoint, PackLabel(GLOBAL_SITE, tokenizer_id(shared), contributions, {}))
    return out
