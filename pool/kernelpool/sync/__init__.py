"""The public blocking API. It is thread-safe, and works inside a running loop."""

from .context import Context
from .job import Job
from .pool import Pool
from .process import Process
from .session import Session

__all__ = ["Context", "Job", "Pool", "Process", "Session"]
