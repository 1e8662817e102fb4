"""`kernelpool serve`: one pool behind several frontends, with one guard before them all."""
