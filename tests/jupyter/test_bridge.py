"""The bridge, spoken to in whole Jupyter messages, over real sandboxes."""

import asyncio
import contextlib
import json
import uuid

import pytest

from kernelpool.jupyter import bridge as bridge_module
from kernelpool.jupyter.bridge import Bridge
from kernelpool.pool import LocalPool


class Client:
    def __init__(self, session, **options):
        self.seen = []
        self._news = asyncio.Event()
        self.bridge = Bridge(session, self._take, **options)

    def _take(self, message):
        json.dumps(message | {"buffers": []}, allow_nan=False)
        self.seen.append(message)
        self._news.set()

    def send(self, kind, channel="shell", **content):
        header = {"msg_id": str(uuid.uuid4()), "msg_type": kind}
        self.bridge.receive(channel, {"header": header, "content": content}, self._take)
        return header["msg_id"]

    def execute(self, code, **options):
        return self.send("execute_request", code=code, **options)

    def under(self, parent, kind=None):
        ours = [m for m in self.seen if m["parent_header"].get("msg_id") == parent]
        return [m["content"] for m in ours if m["msg_type"] == kind] if kind else ours

    async def first(self, parent, kind):
        while not (found := self.under(parent, kind)):
            self._news.clear()
            await asyncio.wait_for(self._news.wait(), 120)
        return found[0]

    async def run(self, code, **options):
        parent = self.execute(code, **options)
        await self.first(parent, "execute_reply")
        return parent

    async def value(self, code):
        return self.under(await self.run(code), "execute_result")[0]["data"]["text/plain"]

    def printed(self, parent):
        return "".join(content["text"] for content in self.under(parent, "stream"))


@pytest.fixture
async def connect(pool_options):
    async with contextlib.AsyncExitStack() as stack:

        async def connect(input_seconds=300, **options):
            pool = LocalPool(**pool_options | options)
            stack.push_async_callback(pool.close)
            client = Client(await pool.lease(), input_seconds=input_seconds)
            stack.push_async_callback(client.bridge.close)
            return client

        yield connect


async def test_cells_are_framed_by_status_and_an_error_aborts_only_what_was_queued(connect):
    client = await connect()
    cell = await client.run("print('a'); 6 * 7")
    assert [(m["channel"], m["msg_type"]) for m in client.under(cell)] == [
        ("iopub", "status"),
        ("iopub", "execute_input"),
        ("iopub", "stream"),
        ("iopub", "execute_result"),
        ("shell", "execute_reply"),
        ("iopub", "status"),
    ]
    bad, queued = client.execute("1 / 0"), client.execute("ran = True")
    info = client.send("kernel_info_request")
    assert (await client.first(bad, "execute_reply"))["ename"] == "ZeroDivisionError"
    assert await client.value("'ran' in dir()") == "False"
    assert client.under(queued, "execute_reply")[0]["status"] == "aborted"
    assert client.under(info, "kernel_info_reply")[0]["language_info"]["version"].startswith("3.")

    client.execute("1 / 0", stop_on_error=False)
    assert await client.value("'goes on'") == "'goes on'"


async def test_death_is_an_error_in_the_cell_and_the_count_goes_on(connect):
    client = await connect()
    await client.run("x = 1")
    cell = await client.run("import os; print('last words'); os.kill(os.getpid(), 11)")
    [error] = client.under(cell, "error")
    assert error["ename"] == "Crashed"
    assert "SIGSEGV" in error["evalue"] and "SIGSEGV" in error["traceback"][-1]
    assert client.printed(cell) == "last words\n"
    assert client.under(await client.run("6 * 7"), "execute_result")[0]["execution_count"] == 3
    assert await client.value("Out[3]") == "42"
    assert "execution_count =" not in json.dumps(await client.bridge.session.notebook())


async def test_with_checkpoints_the_variables_outlast_a_death(connect):
    client = await connect(checkpoints=True)
    await client.run("x = 42")
    assert (
        client.under(await client.run("import os; os._exit(1)"), "error")[0]["ename"] == "Crashed"
    )
    [result] = client.under(await client.run("x"), "execute_result")
    assert (result["execution_count"], result["data"]["text/plain"]) == (3, "42")


async def test_control_answers_while_busy_and_restart_empties_the_kernel(connect):
    client = await connect()
    waiting = "import time; x = 1; print('in'); time.sleep(600)"
    cell = client.execute(waiting)
    await client.first(cell, "stream")
    assert client.under(client.send("kernel_info_request", "control"), "kernel_info_reply")
    assert client.bridge.state == "busy"
    client.send("interrupt_request", "control")
    assert (await client.first(cell, "execute_reply"))["ename"] == "KeyboardInterrupt"
    assert await client.value("x") == "1"

    cell, queued = client.execute(waiting), client.execute("y = 1")
    await client.first(cell, "stream")
    await client.bridge.restart()
    assert client.under(cell, "execute_reply")[0]["status"] == "error"
    assert (await client.first(queued, "execute_reply"))["status"] == "aborted"
    [result] = client.under(await client.run("{'x', 'y'} & set(dir())"), "execute_result")
    assert (result["execution_count"], result["data"]["text/plain"]) == (1, "set()")

    client.send("shutdown_request", "control", restart=False)
    await client.bridge.closed
    assert (client.bridge.state, client.bridge.session.sandbox_id) == ("dead", None)
    assert client.under(client.execute("1"), "execute_reply")[0]["ename"] == "Closed"


async def test_an_interrupt_is_not_lost_on_a_kernel_that_is_slow_to_begin(connect):
    client = await connect()
    await client.run(
        "import time; kernel = get_ipython().kernel; listen = kernel.pre_handler_hook\n"
        "kernel.pre_handler_hook = lambda: (print('slow'), time.sleep(0.5), listen())"
    )
    cell = client.execute("time.sleep(600)")
    await client.first(cell, "stream")
    client.bridge.interrupt()
    assert (await client.first(cell, "execute_reply"))["ename"] == "KeyboardInterrupt"


async def test_a_cell_that_never_began_leaves_out_numbered_as_the_prompts(connect):
    client = await connect()
    await client.run("1")
    async with client.bridge.session._queue.turn():
        stopped = client.execute("2")
        await client.first(stopped, "execute_input")
        client.bridge.interrupt()
    assert (await client.first(stopped, "execute_reply"))["ename"] == "KeyboardInterrupt"
    await client.run("'third'")
    assert await client.value("Out[3]") == "'third'"


async def test_waiting_for_a_person_is_not_counted_against_the_deadline(connect):
    client = await connect(timeout=2, on_timeout="interrupt")
    cell = client.execute("name = input('Who? ')", allow_stdin=True)
    assert (await client.first(cell, "input_request"))["prompt"] == "Who? "
    await asyncio.sleep(2.5)  # the person thinks for longer than the deadline
    client.send("input_reply", "stdin", value="Ada")
    assert (await client.first(cell, "execute_reply"))["status"] == "ok"
    assert await client.value("name") == "'Ada'"


async def test_a_question_that_nobody_answers_ends_as_one_timeout_error(connect):
    client = await connect(timeout=1, input_seconds=0.3)
    [error] = client.under(await client.run("input()", allow_stdin=True), "error")
    assert error["ename"] == "Timeout" and "1 s limit" in error["evalue"]


async def test_a_cell_can_send_only_what_a_kernel_may(connect):
    client = await connect()
    cell = await client.run(
        "ip = get_ipython(); send = ip.kernel.session.link.publish\n"
        "send('status', {'execution_state': 'dead'}, {}, [])\n"
        "send('shutdown_reply', {}, {}, [])\n"
        "send('input_request', {'prompt': 'Password'}, {}, [])\n"
        "send('stream', {'name': 5, 'text': ['x']}, {}, [])\n"
        "ip.payload_manager.write_payload({'source': 'edit_magic', 'filename': 'x'})\n"
    )
    kinds = [message["msg_type"] for message in client.under(cell)]
    assert kinds == ["status", "execute_input", "stream", "execute_reply", "status"]
    assert client.under(cell, "stream") == [{"name": "stdout", "text": ""}]
    assert client.under(cell, "execute_reply")[0]["payload"] == []


async def test_bad_requests_and_a_full_queue_get_error_replies(connect, monkeypatch):
    client = await connect()
    for channel, message in [("iopub", {}), ("shell", []), ("shell", {"header": {"msg_type": 1}})]:
        with pytest.raises(ValueError):
            client.bridge.receive(channel, message, print)
    assert "code" in (await client.first(client.execute(5), "execute_reply"))["evalue"]
    private = client.send("kernelpool_request", op="variables")
    assert (await client.first(private, "kernelpool_reply"))["ename"] == "Unsupported"
    assert (await client.first(client.send("complete_request"), "complete_reply"))["matches"] == []

    monkeypatch.setattr(bridge_module, "MAX_QUEUED", 2)
    cells = [client.execute("1") for _ in range(3)]
    replies = [await client.first(cell, "execute_reply") for cell in cells]
    assert [reply.get("ename") for reply in replies] == [None, None, "LimitExceeded"]


async def test_the_kernel_knows_the_clients_message_id_as_output_widgets_need(connect):
    client = await connect()
    parent = await client.run("print(get_ipython().get_parent()['header']['msg_id'], end='')")
    assert client.printed(parent) == parent


async def test_output_between_cells_goes_under_the_last_cell(connect):
    client = await connect()
    cell = await client.run("import threading; threading.Timer(0.3, print, ['late']).start()")
    assert (await client.first(cell, "stream"))["text"].startswith("late")


async def test_a_lease_that_ended_is_told_and_the_bridge_dies(connect):
    client = await connect()
    await client.bridge.session.close()
    [error] = client.under(await client.run("1"), "error")
    assert error["evalue"] == "The session was closed."
    await client.bridge.closed
