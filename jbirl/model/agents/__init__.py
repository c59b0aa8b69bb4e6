"""Models of whoever decides: what each sees of the world, and the rule by which all of them choose."""
