"""Tests each wall of a sandbox by its effect. `kernelpool verify` is its face."""

from .report import Finding, Report
from .survey import verify

__all__ = ["Finding", "Report", "verify"]
