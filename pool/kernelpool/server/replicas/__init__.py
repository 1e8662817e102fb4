"""Several replicas of the service on one bucket: any of them takes any request."""

from .router import Router

__all__ = ["Router"]
