"""Carrying a session's variables and files to its next sandbox, or into a checkpoint."""
