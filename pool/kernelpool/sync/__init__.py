"""The public blocking API. It is thread-safe, and works inside a running loop."""

from .job import Job
from .pool import Pool
from .session import Session

__all__ = ["Job", "Pool", "Session"]
