"""What the readers of agents' own logs share. Only `pleat replay` loads this package."""
