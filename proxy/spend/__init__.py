"""Usage, prices, the ledger, budgets and reports."""
