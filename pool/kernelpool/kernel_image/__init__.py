"""Points a checkout at the top-level kernel_image/. A wheel has that folder here instead.

Type checkers do not follow `__path__`, so each guest module that the host imports has a stub.
"""

from pathlib import Path

__path__ = [str(Path(__file__).resolve().parents[3] / "kernel_image")]
