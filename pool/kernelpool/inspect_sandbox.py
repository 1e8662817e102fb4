"""A sandbox provider for Inspect AI, which loads this module through its entry point."""

from __future__ import annotations

import base64
import re
from pathlib import Path
from typing import ClassVar, Literal, overload

import anyio
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)

from .api import AsyncPool, AsyncSession
from .api.pool import AsyncPoolBase
from .cli.settings import pool_options_from
from .errors import BackendError, Closed
from .kernel.transfer import os_error
from .limits import Limits
from .remote import connect_async
from .result import Result

_DAY = 24 * 3600
# Inspect has limits of its own on time and on the samples at once, and no sample uses the kernel.
_DEFAULTS = {
    "timeout": _DAY,
    "lease_timeout": _DAY,
    "idle_timeout": None,
    "max_waiting": 100_000,
    "preload": (),
    "output": "10m",
}

# Files go through commands, as Inspect's are anywhere and have the permissions of its commands.
_FILE_CALL = """
import binascii, os, shutil, sys
path, *span = sys.argv[1:]
try:
    if span:
        with open(path, "rb") as file:
            file.seek(int(span[0]))
            sys.stdout.buffer.write(binascii.b2a_base64(file.read(int(span[1]))))
    else:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with open(path, "wb") as file:
            shutil.copyfileobj(sys.stdin.buffer, file)
except OSError as error:
    print(error.strerror or error, file=sys.stderr)
    os._exit(error.errno or 5)
"""

# Inspect writes a sample's setup script to /tmp and executes it, and /tmp is noexec here.
_SETUP_CALL = re.compile(r'.*exec env "[^"]*" "\$1".* /tmp/\w{22}', re.S)
_RUN_A_COPY = 'c=/workspace/.${0##*/}; cp "$0" "$c" && "$@" "$c"; s=$?; rm -f "$c"; exit $s'

Config = SandboxEnvironmentConfigType | None


@sandboxenv(name="kernelpool")
class KernelpoolSandbox(SandboxEnvironment):
    """One lease for each sample. The config is a settings file, or a service's URL."""

    _pools: ClassVar[dict[Config, tuple[AsyncPoolBase, Limits]]] = {}

    def __init__(self, session: AsyncSession, limits: Limits) -> None:
        super().__init__()
        self.session = session
        self._piece = limits.output * 7 // 10  # of a file: in base64 it is within the cap on output

    @classmethod
    def config_files(cls) -> list[str]:
        return ["kernelpool.toml"]

    @classmethod
    async def task_init(cls, task_name: str, config: Config) -> None:
        if config not in cls._pools:
            pool, limits = _pool_for(config)
            cls._pools[config] = (await pool.__aenter__(), limits)

    @classmethod
    async def task_cleanup(cls, task_name: str, config: Config, cleanup: bool) -> None:
        if config in cls._pools:
            with anyio.CancelScope(shield=True):
                await cls._pools.pop(config)[0].close()

    @classmethod
    async def sample_init(
        cls, task_name: str, config: Config, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        (pool, limits), profile = cls._pools[config], metadata.get("kernelpool_profile")
        return {"default": cls(await pool.lease(profile=profile), Limits() if profile else limits)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: Config,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        with anyio.CancelScope(shield=True):
            for environment in environments.values():
                await environment.as_type(cls).session.close()

    def default_polling_interval(self) -> float:
        return 0.2

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        await self._check_user(user)
        if _SETUP_CALL.fullmatch(" ".join(cmd)[-1000:]):
            cmd = ["/bin/sh", "-c", _RUN_A_COPY, cmd[-1], *cmd[:-1]]
        try:
            result = await self.session.exec(cmd, stdin=input, cwd=cwd, env=env, timeout=timeout)
        except (Closed, BackendError) as error:
            raise SandboxUnavailableError(str(error)) from error
        printed = result.stdout + result.stderr
        if result.status == "timeout":
            raise SandboxTimeoutError(result.notice or "Timed out.", printed, reason="command")
        if result.truncated:
            raise OutputLimitExceededError(
                SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR, printed
            )
        if _could_not_start(cmd[0], result):
            raise PermissionError(result.stderr.strip())
        # The model should hear of an OOM kill, and of files that a replacement lost.
        has_loss = result.status in ("oom", "crashed") or result.workspace == "lost"
        stderr = result.stderr + (f"{result.notice}\n" if has_loss and result.notice else "")
        return ExecResult(result.ok, result.exit_code, result.stdout, stderr)

    async def _check_user(self, user: str | None) -> None:
        if user is not None:
            own = (await self.exec(["sh", "-c", "id -u; id -un"])).stdout.split()
            if user not in own:
                raise SandboxUserUnsupportedError(
                    f"A kernelpool sandbox has one unprivileged user, and it is not {user!r}."
                )

    async def _file_call(self, file: str, *span: int, data: str | bytes | None = None) -> str:
        command = ["python3", "-I", "-S", "-c", _FILE_CALL, file, *map(str, span)]
        result = await self.exec(command, data)
        if not result.success:
            raise os_error(result.returncode, result.stderr, file)
        return result.stdout

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        await self._check_user(user)
        await self._file_call(file, data=contents)

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...
    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...
    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        await self._check_user(user)
        content, limits = bytearray(), SandboxEnvironmentLimits
        while True:
            piece = base64.b64decode(await self._file_call(file, len(content), self._piece))
            content += piece
            if len(content) > limits.MAX_READ_FILE_SIZE:
                raise OutputLimitExceededError(limits.MAX_READ_FILE_SIZE_STR, None)
            if len(piece) < self._piece:
                return content.decode() if text else bytes(content)


def _could_not_start(program: str, result: Result) -> bool:
    """A shell exits with 126 too, for a program that it could not start."""
    return result.exit_code == 126 and result.stderr == f"{program}: Permission denied\n"


def _pool_for(config: Config) -> tuple[AsyncPoolBase, Limits]:
    """A service's limits are taken to be the defaults."""
    if not isinstance(config, str | None):
        raise ValueError("kernelpool's config is the path of a settings file, or a service's URL.")
    if config and config.startswith(("http://", "https://")):
        return connect_async(config), Limits()
    options = pool_options_from(Path(config) if config else None, _DEFAULTS)
    return AsyncPool(**options), options["limits"]
