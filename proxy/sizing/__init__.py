"""How large a call is in the provider's tokens, and how large it may be."""
