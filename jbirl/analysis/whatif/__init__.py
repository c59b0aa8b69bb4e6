"""What the modelled expert would do, as fitted and under a scenario."""
