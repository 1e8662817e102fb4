"""Runs a script that may connect to one loopback port, and look up no name.

Usage: confined.py PORT SCRIPT [ARGUMENT ...]
"""

import functools
import os
import runpy
import sys

import kernelpool

port, sys.argv = int(sys.argv[1]), sys.argv[2:]


def confine(event, arguments):
    if event == "socket.connect" and isinstance(arguments[1], tuple):
        place = arguments[1][:2]
    elif event == "socket.getaddrinfo":
        place = (os.fsdecode(arguments[0] or ""), int(arguments[1] or 0))
    elif event == "socket.gethostbyname":
        place = arguments
    else:
        return
    if place != ("127.0.0.1", port):
        # Telemetry would swallow an exception.
        print(f"The script tried to reach {place}.", file=sys.stderr, flush=True)
        os._exit(3)


if os.environ.get("CHEAP_POOLS"):  # the default stock and preload would triple a recipe's cost
    kernelpool.Pool = functools.partial(kernelpool.Pool, warm=0, preload=())
    kernelpool.AsyncPool = functools.partial(kernelpool.AsyncPool, warm=0, preload=())
sys.addaudithook(confine)
sys.path[0] = os.path.dirname(sys.argv[0])
runpy.run_path(sys.argv[0], run_name="__main__")
