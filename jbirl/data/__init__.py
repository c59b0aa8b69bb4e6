"""Observed decisions, preferences and covariates, as tables that are checked against a world."""
