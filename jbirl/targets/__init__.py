"""A model as a `Target`, in coordinates that suit its prior."""
