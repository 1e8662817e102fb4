"""What a caller says about one cell."""

from __future__ import annotations

from dataclasses import dataclass

from .config import check_code, check_seconds


@dataclass(slots=True)
class CellArguments:
    """They are checked as this is made, so that a bad one costs no sandbox and no request."""

    code: str
    timeout: float | None = None
    structured: bool = False

    def __post_init__(self) -> None:
        self.code = check_code(self.code)
        if self.timeout is not None:
            self.timeout = check_seconds("timeout", self.timeout)
        if not isinstance(self.structured, bool):
            raise TypeError(f"structured must be True or False, not {self.structured!r:.60}.")
