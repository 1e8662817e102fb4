"""Runs one shell request at a time in a session, and words the outcome as a kernel would."""

from __future__ import annotations

from collections.abc import Callable

from ..config import check_code
from ..kernel import Message
from ..result import Result
from ..session import LocalSession
from ..session.execution.cell import Cell
from . import sanitize
from .history import InputHistory
from .interactive_cell import InteractiveCell
from .sanitize import Content

Emit = Callable[[Message], None]

EXIT_COMMANDS = ("exit", "quit", "exit()", "quit()")
ERROR_NAMES = {
    "timeout": "Timeout",
    "oom": "OutOfMemory",
    "crashed": "Crashed",
    "interrupted": "KeyboardInterrupt",
}


def failure(name: str, text: str, traceback: list[str] | None = None) -> Content:
    lines = [*(traceback or ()), f"\x1b[31m{text}\x1b[0m"]
    return {"status": "error", "ename": name, "evalue": text, "traceback": lines}


class Executor:
    def __init__(
        self, session: LocalSession, input_seconds: float, language: str | None = None
    ) -> None:
        self.count = 0
        self.info = sanitize.kernel_info({}, language)
        self._language = language
        self._session = session
        self._settings = session.settings
        self._input_seconds = input_seconds
        self._history = InputHistory()
        self._cell: InteractiveCell | None = None
        self._counting_in: str | None = ""  # the sandbox whose own count agrees with ours
        self._pending_notice = ""  # a loss that a widget or silent cell met, for the next cell

    async def fetch_info(self) -> None:
        self.info = sanitize.kernel_info(
            await self._ask(Message("kernel_info_request", {})) or {}, self._language
        )

    async def reset(self) -> None:
        await self._session.reset()
        self.count, self._pending_notice, self._history = 0, "", InputHistory()

    def interrupt(self) -> None:
        if self._cell and self._cell.kernel:
            self._cell.interrupt_owed = True
            self._send_sigint()
        else:
            self.halt()  # it has not reached a kernel, and now it never will

    def _send_sigint(self) -> None:
        """As in a notebook: a cell that goes on is left to its deadline."""
        if self._cell and (kernel := self._cell.kernel):
            kernel.interrupt()

    def halt(self) -> None:
        if self._cell:
            self._cell.halt()

    def answer(self, text: str) -> None:
        if self._cell and self._cell.asking:
            self._cell.stop_waiting()
            if kernel := self._cell.kernel:
                kernel.send_input(text)

    def sanitized(self, message: Message) -> Message | None:
        if (content := sanitize.published(message.type, message.content)) is None:
            return None
        if message.type == "execute_result":
            content["execution_count"] = self.count
        if message.type in sanitize.COMMS:
            return Message(message.type, content, message.metadata, message.buffers)
        return Message(message.type, content)

    async def perform(self, request: Message, emit: Emit, header: Content | None = None) -> Content:
        """The reply's content. `emit` gets what goes on iopub, and each `input_request`.

        The kernel sees the client's `header`: an Output widget claims outputs by its `msg_id`.
        """
        kind = request.type
        if kind == "execute_request":
            return (await self.execute(request.content, emit, header))[1]
        if kind == "kernel_info_request":
            return self.info
        if kind == "history_request":
            return self._history.reply(request.content)
        if kind in sanitize.COMMS:
            self._keep_loss((await self._run(request, emit, header))[0])
            return {"status": "ok"}
        if kind not in sanitize.REPLIES:
            return failure("Unsupported", f"{kind:.60} is not supported.")
        reply = await self._ask(Message(kind, request.content))
        return sanitize.reply(
            kind, failure("Crashed", "The kernel died.") if reply is None else reply
        )

    async def _ask(self, request: Message) -> Content | None:
        cell = Cell(request, self._settings.control_timeout, quiet=True, language=self._language)
        await self._session.request(cell)
        return cell.reply

    async def execute(
        self, content: Content, emit: Emit, header: Content | None = None
    ) -> tuple[Result, Content]:
        if not isinstance(content.get("code"), str):
            raise ValueError("An execute_request needs `code`, as text.")
        code, silent = check_code(content["code"]), bool(content.get("silent"))
        stored = not silent and bool(content.get("store_history", True)) and bool(code.strip())
        expressions = content.get("user_expressions")
        # In a sandbox exit() ends only the cell, so the wish to leave a console is read here.
        leaving = code.strip() in EXIT_COMMANDS and bool(content.get("allow_stdin"))
        leaving &= self._language is None
        options = {
            "code": "exit()" if leaving else code,
            "silent": silent,
            "store_history": stored,
            "user_expressions": expressions if isinstance(expressions, dict) else {},
            "allow_stdin": bool(content.get("allow_stdin")),
            "stop_on_error": False,  # the queue is on this side
        }
        self.count += stored
        if not silent:
            emit(Message("execute_input", {"code": code, "execution_count": self.count}))
            _warn(emit, self._pending_notice)
            self._pending_notice = ""
        result, reply = await self._run(Message("execute_request", options), emit, header)
        if leaving:
            reply["payload"] = [{"source": "ask_exit", "keepkernel": False}]
        if stored:
            self._history.add(self.count, code, result.value)
        if silent:
            self._keep_loss(result)
        elif result.status in ERROR_NAMES:
            emit(Message("error", sanitize.published("error", reply) or {}))
        else:
            _warn(emit, result.notice)
        return result, reply

    async def _run(
        self, request: Message, emit: Emit, header: Content | None
    ) -> tuple[Result, Content]:
        may_ask = request.type == "execute_request" and request.content["allow_stdin"]

        def on_message(message: Message) -> None:
            if message.type == "input_request":
                if may_ask:
                    cell.stop_waiting()  # an interrupt may have ended an earlier question
                    cell.start_waiting()
                    emit(Message(message.type, sanitize.prompt(message.content)))
            elif message.type == "execute_input" and cell.interrupt_owed:
                cell.interrupt_owed = False  # the first came before the kernel listened for one
                self._send_sigint()
            elif message.type == "error" and cell.halted:
                pass  # our own SIGINT; the error that says why takes this one's place
            elif output := self.sanitized(message):
                emit(output)

        settings = self._settings
        self._cell = cell = InteractiveCell(
            request,
            self._session.timeout,
            on_message=on_message,
            on_timeout=settings.on_timeout,
            language=self._language,
            header=header,
        )
        cell.allowance = self._input_seconds
        try:
            if request.type == "execute_request" and request.content["store_history"]:
                await self._align_count()
            result = await self._session.request(cell)
        finally:
            self._cell = None
            cell.finish()
        if cell.reply is None:
            self._counting_in = ""  # we counted a cell that the kernel may never have seen
        reply = sanitize.reply("execute_request", cell.reply or {})
        if name := ERROR_NAMES.get(result.status):
            reply |= failure(name, result.notice or name, reply.get("traceback"))
        return result, reply

    async def _align_count(self) -> None:
        """A new sandbox counts from 1, but tracebacks and `Out[n]` must match the prompts."""
        if (
            self._language is None
            and self.count > 1
            and self._counting_in != self._session.sandbox_id
        ):
            code = f"__import__('IPython').get_ipython().execution_count = {self.count}"
            await self._ask(Message.execute(code, silent=True))
        self._counting_in = self._session.sandbox_id

    def _keep_loss(self, result: Result) -> None:
        if result.notice and (result.state != "kept" or result.status == "timeout"):
            self._pending_notice = result.notice


def _warn(emit: Emit, notice: str | None) -> None:
    if notice:
        emit(Message("stream", {"name": "stderr", "text": f"[kernelpool] {notice}\n"}))
