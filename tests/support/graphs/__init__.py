"""Whole programs, random and fixed."""
