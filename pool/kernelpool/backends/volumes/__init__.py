"""Workspaces on disk, each of which outlives the sandboxes that use it."""
