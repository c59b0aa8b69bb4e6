"""A model's posterior as samplers see it: a `Target`, in coordinates and with a force that suit the problem."""
