"""Tables and runs, in and out."""
