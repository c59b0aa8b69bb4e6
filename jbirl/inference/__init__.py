"""Samplers, warm-up, diagnostics and optimisers. They see a `Target`, and know no model."""
