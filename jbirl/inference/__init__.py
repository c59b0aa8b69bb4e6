"""One driver and its samplers, diagnostics and the `Posterior`; annealing and optimisation for point estimates."""
