"""Worlds that share their parameters and their storage."""
