"""What every layer shares: errors, labels, limits, digests, pytrees and sparse arrays."""
