"""Messages, turns, fingerprints and token counts, in no provider's format."""
