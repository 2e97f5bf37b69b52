"""Tokenizers fitted to counts alone, for federated sites and for differential privacy.

`summarise` makes a summary where the data is, and `merge` builds a tokenizer from one or several.
"""
