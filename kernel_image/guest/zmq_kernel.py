"""An unmodified ipykernel application, reached over ZMQ as any Jupyter client reaches it.

This is slower than `direct_kernel`, and uses public interfaces only. A thread relays to the
supervisor.
"""

from __future__ import annotations

import os
import sys
import threading

from ipykernel.kernelapp import IPKernelApp

from . import messages
from .link import Link
from .shell import SandboxKernel, configuration
from .zmq_relay import Relay


def serve(link: Link) -> None:
    config = configuration()
    config.IPKernelApp.update(
        transport="ipc",
        ip=f"/tmp/.kernel-{os.getpid()}",
        connection_file=f"/tmp/.kernel-{os.getpid()}.json",
        kernel_class=SandboxKernel,
        capture_fd_output=False,  # the supervisor has 1 and 2
        log_level="ERROR",
    )
    with open(os.devnull, "w") as null:
        sys.__stdout__, stdout = null, sys.__stdout__  # type: ignore[misc]
        app = IPKernelApp.instance(config=config)
        app.initialize([])  # prints how to connect
        sys.__stdout__ = stdout  # type: ignore[misc]
    app.session.pack = messages.dump  # the default packer loses text with a lone surrogate
    app.kernel.shell.control = link.control
    relay = Relay(link, app.abs_connection_file)
    threading.Thread(target=relay.run, name="kernelpool-relay", daemon=True).start()
    app.start()
