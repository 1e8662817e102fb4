"""One module for each way to get a pool. ../conftest.py says what a module holds."""
