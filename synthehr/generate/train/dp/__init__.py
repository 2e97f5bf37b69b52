"""Train a generator with differential privacy (DP), with the person as the unit.

dp_training       the whole method, from the run's data to a saved model
budget            how ε and δ are divided, and the guarantee that results
noisy_statistics  the queries asked before DP-SGD: tokenizer, cells, token rates, moments
plan, schedule    what is fixed before the first step, and how many steps fit the time
dp_sgd            the training itself, which reads `person_windows` and minimises `loss`
"""
