"""`pleat demo` and `pleat replay`: the real proxy against the simulated provider, offline."""
