"""What is computed, written once: parameters, agents, evidence and populations, joined in a `Model`."""
