"""Grids, random worlds, simulated demonstrators and Gymnasium."""
