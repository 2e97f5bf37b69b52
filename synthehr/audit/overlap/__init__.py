"""Measure the n-gram overlap between real and synthetic records. The checks turn it into verdicts.

An *owner* is anyone whose n-grams are indexed: a real person, a released patient or a canary. Owners are numbered from
0, real people first. A *family* is one way of cutting records into n-grams; `ngrams` lists them.
"""
