"""`kernelpool serve`: one pool behind several doors, with one guard before them all."""
