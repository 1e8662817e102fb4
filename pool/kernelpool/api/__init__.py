"""The public asyncio API. It is the same over a local pool and over a service's."""

from .context import AsyncContext
from .job import AsyncJob
from .pool import AsyncPool
from .process import AsyncProcess
from .session import AsyncSession

__all__ = ["AsyncContext", "AsyncJob", "AsyncPool", "AsyncProcess", "AsyncSession"]
