"""The public asyncio API. It is the same over a local pool and over a service's."""

from .pool import AsyncPool
from .session import AsyncSession

__all__ = ["AsyncPool", "AsyncSession"]
