"""What the terminal and every report say of a model whose training `--train-minutes` cut short."""


def shortfall_notes(cut_short_at: float | None, model: str = "generator") -> list[str]:
    """Return a note on a training that took only this share of its steps, or no note for one that took them all."""
    if cut_short_at is None:
        return []
    share = f"{cut_short_at:.0%}" if cut_short_at else "under 1%"
    return [
        f"--train-minutes cut the {model}'s training short, at {share} of its planned steps. "
        "A full training may give a better model."
    ]
