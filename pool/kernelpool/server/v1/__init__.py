"""The service's own HTTP API."""

from ..door import Door, new_api
from ..service import Service


def door(service: Service) -> Door:
    return Door(app=new_api(), paths=("/v1",))
