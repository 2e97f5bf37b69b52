"""The optimisation loop that every model shares, its learning-rate schedule, and the Muon optimiser."""
