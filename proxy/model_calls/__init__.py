"""Pleat's own calls to a model."""
