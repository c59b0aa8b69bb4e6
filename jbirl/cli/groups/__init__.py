"""The options that state a model and its fit, a group to a file. `in_groups` gives them to a command."""
