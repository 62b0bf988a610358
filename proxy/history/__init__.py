"""A conversation in no provider's format: its messages, turns and tokens, and what the agent did in them."""
