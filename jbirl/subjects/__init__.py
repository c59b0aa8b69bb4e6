"""Subjects whose parameters differ within a population."""
