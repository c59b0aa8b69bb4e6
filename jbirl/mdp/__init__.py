"""Finite MDPs and the solvers that go from a reward to values and policies."""
