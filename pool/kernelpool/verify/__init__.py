"""Tests each restriction of a sandbox by its effect. `kernelpool verify` runs it."""

from .report import Finding, Report
from .runner import verify

__all__ = ["Finding", "Report", "verify"]
