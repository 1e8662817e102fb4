"""`python -m kernelpool` is the `kernelpool` command."""

from .cli import main

if __name__ == "__main__":
    raise SystemExit(main())
