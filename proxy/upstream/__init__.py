"""The providers: routing, the HTTP client, their errors, and their models' limits, prices and caches."""
