"""Runs compiled steps: the executor, handles and workspace."""
