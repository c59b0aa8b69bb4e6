"""Demonstrations, rewards, priors and experts, and the `Problem` that joins them into a log density."""
