"""Looking at things from outside a running proxy: finished runs, the settings, and the price list."""
