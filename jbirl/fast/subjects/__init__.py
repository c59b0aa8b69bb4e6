"""Shortcuts for a population of subjects."""
