"""Score predictions against what happened, beside baselines."""
