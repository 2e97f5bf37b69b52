"""Tokenizers from summaries, for federated sites and for differential privacy."""
