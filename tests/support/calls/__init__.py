"""Random calls of single functions for the property tests, and how their results are judged."""
