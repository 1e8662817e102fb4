"""The recipe of the default image, and the code that runs inside a sandbox."""
