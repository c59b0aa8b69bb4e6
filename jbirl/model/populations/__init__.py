"""How subjects' parameters differ within a population."""
