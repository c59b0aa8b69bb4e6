"""What a posterior is for: evaluation, decisions, risk and queries."""
