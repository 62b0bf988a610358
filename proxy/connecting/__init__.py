"""Point an agent's own settings at Pleat, and undo that."""
