"""A run's ledger, and what is said of it."""
