"""A pool's containers as the engine sees them, so that a test need not take the pool's word."""

import contextlib
from unittest import mock

from kernelpool.backends import create_backend
from kernelpool.backends.docker import connect
from kernelpool.spec import LABEL


def exists(container):
    with connect() as client:
        return bool(client.containers(all=True, filters={"id": container}))


def remove(container):
    with connect() as client:
        client.remove_container(container, force=True)


def owned_by(owner):
    with connect() as client:
        found = client.containers(all=True, filters={"label": f"{LABEL}={owner}"})
    return {container["Id"] for container in found}


@contextlib.contextmanager
def watching():
    """Gives a function that lists the containers of the pools made inside the block."""
    backends = []

    def create(name):
        backends.append(create_backend(name))
        return backends[-1]

    with mock.patch("kernelpool.pool.pool.create_backend", create):
        yield lambda: set().union(*(owned_by(backend._owner) for backend in backends))
