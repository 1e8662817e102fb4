"""Running requests in a session's kernel: their order, deadlines and results."""
