"""The public asyncio API. It is the same over a local pool and over a service's."""

from .job import AsyncJob
from .pool import AsyncPool
from .session import AsyncSession

__all__ = ["AsyncJob", "AsyncPool", "AsyncSession"]
