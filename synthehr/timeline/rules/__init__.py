"""Learn the grammar: which constraints the training data keeps, so that the sampler must keep them too.

`learn` turns counts into constraints, for both ways of fitting a tokenizer. The counts are either exact
(`code_counts` and `timeline_counts`) or come from summaries (`summary.constraint_counts`). `breaches` finds the rows
that both kinds of count are taken from.
"""
