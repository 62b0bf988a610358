"""Routing, the HTTP client, error classes, retries and model limits."""
