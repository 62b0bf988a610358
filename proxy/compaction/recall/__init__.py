"""Bring folded passages back when the user's message bears on them."""
