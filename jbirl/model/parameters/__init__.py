"""Named parameters, their order in θ, and their priors."""
