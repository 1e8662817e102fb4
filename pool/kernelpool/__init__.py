"""Warm, stateful, isolated Python kernels for AI agents. Only the names in __all__ are public."""

from .api import AsyncContext, AsyncJob, AsyncPool, AsyncProcess, AsyncSession
from .charts import Chart
from .config import Profile
from .errors import BackendError, Closed, KernelPoolError, LimitExceeded, PoolBusy
from .limits import Limits
from .records import FileInfo, ProfileStats, Stats, Usage, Variable
from .remote import connect, connect_async
from .result import CellError, Image, Result, Table
from .session import Checkpoint
from .sync import Context, Job, Pool, Process, Session

__all__ = [
    "AsyncContext",
    "AsyncJob",
    "AsyncPool",
    "AsyncProcess",
    "AsyncSession",
    "BackendError",
    "CellError",
    "Chart",
    "Checkpoint",
    "Closed",
    "Context",
    "FileInfo",
    "Image",
    "Job",
    "KernelPoolError",
    "LimitExceeded",
    "Limits",
    "Pool",
    "PoolBusy",
    "Process",
    "Profile",
    "ProfileStats",
    "Result",
    "Session",
    "Stats",
    "Table",
    "Usage",
    "Variable",
    "connect",
    "connect_async",
]

__version__ = "0.1.0"  # as in pyproject.toml
