"""The `kernelpool` provisioner, which jupyter_client finds through an entry point.

The pool lives in a process of its own (`process`). A blocking KernelManager runs its event loop
only during its own calls, so a pool on that loop would relay nothing and enforce no deadline.
"""

from __future__ import annotations

import asyncio
import os
from typing import Any

from jupyter_client.connect import KernelConnectionInfo
from jupyter_client.provisioning.local_provisioner import LocalProvisioner

from ..errors import BackendError

READY = "ready"


class Provisioner(LocalProvisioner):
    async def launch_kernel(self, cmd: list[str], **kwargs: Any) -> KernelConnectionInfo:
        """Returns once the sandbox is up, or raises with the reason, which Jupyter then shows."""
        ours, theirs = os.pipe()
        try:
            kwargs["pass_fds"] = (*kwargs.get("pass_fds", ()), theirs)
            connection = await super().launch_kernel([*cmd, f"--report-to={theirs}"], **kwargs)
        except BaseException:
            os.close(ours)
            raise
        finally:
            os.close(theirs)
        try:
            if (report := await asyncio.to_thread(_read, ours)) != READY:
                report = report or "Its process ended; Jupyter's log has its last words."
                raise BackendError(f"The kernelpool kernel did not start. {report}")
        except BaseException:
            await self.kill()
            await self.wait()
            raise
        return connection


def _read(fd: int) -> str:
    with open(fd, encoding="utf-8", errors="replace") as pipe:
        return pipe.readline().strip()
