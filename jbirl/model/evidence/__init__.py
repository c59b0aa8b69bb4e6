"""Each kind of data as arrays, and the log probability of each observation in it."""
