"""What is slow to make is kept in the process and on disk."""
