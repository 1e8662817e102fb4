"""Finds the image's Jupyter kernels, and knows the little that differs between their languages."""

from __future__ import annotations

import importlib.util
import json
import os
import re
import shutil
import sys
from typing import Any

from jupyter_client.kernelspec import KernelSpec, KernelSpecManager

# bash_kernel types a cell into a terminal, where a tab completes, `!` expands, stderr joins stdout
# and a command that reads takes the next line. So it gets one line, which reads the cell from a
# file. It would also restart a shell that has exited, and say that all went well; and at a second
# interrupt it would end the cell while the command ran on.
_BASH = """
import os, signal, sys, threading
from bash_kernel.kernel import BashKernel
from ipykernel.kernelapp import IPKernelApp

PIPES = f"/proc/{os.getpid()}/fd"
SCRIPT = f"{PIPES}/{os.memfd_create('cell')}"  # /tmp may be full
# It knows that a cell has ended by the prompt, which `activate` or a .bashrc would change.
PROMPT = 'PROMPT_COMMAND="{ PS1=${PS1@Q}; } 2>/dev/null"; PROMPT_COMMAND[99]=$PROMPT_COMMAND'
DISPLAYS = (
    'for _ in display displayHTML displayJS; do set -- $_; eval "_$(declare -f $1)"; '
    'eval "$1() { _$1 \\\\"\\\\$@\\\\" 2>/dev/tty; }"; done; set --'
)

def named(error):
    if not error["evalue"].isdigit():
        return error
    return error | {"ename": "ExitStatus", "exit_code": int(error["evalue"])}

def end_with(pid):
    end = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    if end.si_code != os.CLD_EXITED:
        os.kill(os.getpid(), end.si_status)
    os._exit(end.si_status)

class Kernel(BashKernel):
    def _start_bash(self):
        if hasattr(self, "bashwrapper"):
            threading.Event().wait()
        super()._start_bash()
        pid = self.bashwrapper.child.pid
        self.bashwrapper.child.isalive = lambda: True  # it would take the exit status
        threading.Thread(target=end_with, args=[pid], daemon=True).start()
        self.bashwrapper.child.delaybeforesend = None
        self.bashwrapper.run_command(f"{PROMPT}; {DISPLAYS}")

    def send_response(self, stream, kind, content, *args, **kwargs):
        content = named(content) if kind == "error" else content
        return super().send_response(stream, kind, content, *args, **kwargs)

    def do_execute(self, code, silent, store_history=1, user_expressions=None, allow_stdin=0):
        with open(SCRIPT, "w", encoding="utf-8") as script:
            script.write(code)
        shell, interrupts = self.bashwrapper, []
        signal.signal(signal.SIGINT, lambda *_: interrupts.append(shell.child.sendintr()))
        reply = super().do_execute(f". {SCRIPT} </dev/null >{PIPES}/1 2>{PIPES}/2", silent)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        if interrupts:  # one that met no command has left a further prompt
            shell.child.sendline("echo kernelpool''_ready >/dev/tty")
            shell.child.expect_exact("kernelpool_ready")
            shell._expect_prompt()
        return named(reply) if reply["status"] == "error" else reply

IPKernelApp.launch_instance(kernel_class=Kernel, capture_fd_output=False, log_level="ERROR")
"""
FLUSHED = "kernelpool_flushed"
# Its kernel puts pipes that nothing reads in the place of these, and passes on only the console.
_DENO_STREAMS = """
for (const name of ["stdout", "stderr"]) {
    const decoder = new TextDecoder();
    Deno[name].writeSync = (bytes) => {
        Deno.jupyter.broadcast("stream", {name, text: decoder.decode(bytes, {stream: true})});
        return bytes.length;
    };
    Deno[name].write = async (bytes) => Deno[name].writeSync(bytes);
}
"""
_DENO: dict[str, Any] = {
    "env": {"NO_COLOR": "1", "DENO_NO_UPDATE_CHECK": "1"},
    "interrupt_mode": "message",
    "metadata": {
        "kernelpool_prelude": _DENO_STREAMS,
        # It says that it is idle while the cell's output is still queued. This comes after that.
        "kernelpool_flush": f"await Deno.jupyter.broadcast('{FLUSHED}', {{}})",
    },
}


def _kernels() -> dict[str, KernelSpec]:
    """By language, and by the name of each kernelspec."""
    found: dict[str, KernelSpec] = {}
    installed = KernelSpecManager(ensure_native_kernel=False).get_all_specs()
    for name, entry in sorted(installed.items(), reverse=True):
        spec = KernelSpec(resource_dir=entry["resource_dir"], **entry["spec"])
        found[spec.language.lower()] = found[name] = spec
    if importlib.util.find_spec("bash_kernel") and shutil.which("bash"):
        argv = [sys.executable, "-I", "-B", "-c", _BASH, "-f", "{connection_file}"]
        found["bash"] = KernelSpec(argv=argv, language="bash", metadata={"transport": "ipc"})
    path = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])
    if deno := shutil.which("deno", path=path):
        argv = [deno, "jupyter", "--kernel", "--conn", "{connection_file}"]
        for language in ("javascript", "typescript"):
            spec = KernelSpec(argv=argv, language=language, **_DENO)
            found.setdefault(language, spec)
    return found


def find(language: str) -> KernelSpec | None:
    return _kernels().get(language)


def names() -> list[str]:
    """A kernelspec's own name is listed only where its language would give another kernel."""
    kernels = _kernels()
    named = (
        name
        for name, spec in kernels.items()
        if name == spec.language.lower() or kernels[spec.language.lower()] is not spec
    )
    return sorted({"python", *named})


def _hex(text: str) -> str:
    return "".join(f"\\x{byte:02x}" for byte in text.encode())


def with_environment(language: str, env: dict[str, str]) -> tuple[str, str]:
    """Code that sets these environment variables, and code that puts back what they were."""
    if language == "bash":
        if not all(re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) for name in env):
            raise ValueError("In bash, an environment variable's name must be an identifier.")
        keys = " ".join(env)
        values = " ".join(f"{name}=$'{_hex(value)}'" for name, value in env.items())
        return (
            f"_kernelpool_env=$(declare -p {keys} 2>/dev/null || :); export {values}",
            f'unset {keys}; eval "$_kernelpool_env"; unset _kernelpool_env',
        )
    if language in ("javascript", "typescript"):
        saved = "globalThis[Symbol.for('kernelpool.env')]"
        return (
            f"{saved} = {json.dumps(list(env.items()))}.map(([name, value]) => "
            "{ const old = process.env[name]; process.env[name] = value; return [name, old] })",
            f"for (const [name, old] of {saved}) "
            "old === undefined ? delete process.env[name] : process.env[name] = old",
        )
    if language == "r":
        keys = ", ".join(f'"{_hex(name)}"' for name in env)
        values = ", ".join(f'"{_hex(name)}" = "{_hex(value)}"' for name, value in env.items())
        return (
            f".kernelpool_env <- Sys.getenv(c({keys}), NA, names = TRUE); Sys.setenv({values})",
            f"Sys.unsetenv(c({keys})); if (any(!is.na(.kernelpool_env))) "
            "do.call(Sys.setenv, as.list(na.omit(.kernelpool_env))); rm(.kernelpool_env)",
        )
    raise ValueError(f"Environment variables cannot be set for one cell in {language}.")
