"""A session's files: the file calls, and the copy that the host holds."""
