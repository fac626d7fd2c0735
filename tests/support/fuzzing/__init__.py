"""Searches for calls of the bindings that crash."""
