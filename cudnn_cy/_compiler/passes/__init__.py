"""The passes from a traced program to calls. compile.py gives their order."""
