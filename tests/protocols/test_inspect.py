"""The Inspect AI provider: the checks in Inspect's own package, and whole evaluations."""

import inspect_ai
import pytest
import pytest_asyncio
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import OutputLimitExceededError, SandboxUserUnsupportedError
from inspect_ai.util._sandbox import self_check

from kernelpool.inspect_sandbox import KernelpoolSandbox

NEED_ANOTHER_USER = {"test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"}

on_one_loop = pytest.mark.asyncio(loop_scope="module")


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    file = tmp_path_factory.mktemp("inspect") / "settings.toml"
    file.write_text('memory = "512m"\nwarm = 0\n')
    return str(file)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def box(config):
    await KernelpoolSandbox.task_init("checks", config)
    yield (await KernelpoolSandbox.sample_init("checks", config, {}))["default"]
    await KernelpoolSandbox.task_cleanup("checks", config, True)


@on_one_loop
@pytest.mark.parametrize("name", self_check.__all__)
async def test_self_check(box, name):
    if name in NEED_ANOTHER_USER:
        with pytest.raises(SandboxUserUnsupportedError, match="root"):
            await getattr(self_check, name)(box)
    else:
        await getattr(self_check, name)(box)


@on_one_loop
async def test_limits_are_reported_and_the_files_stay(box):
    await box.write_file("kept", "a\r\nb", user="10001")
    result = await box.exec(["python", "-c", "b'x' * 2**30"])
    assert (result.returncode, "Out of memory" in result.stderr) == (137, True)
    with pytest.raises(OutputLimitExceededError) as caught:
        await box.exec(["sh", "-c", "yes | head -c 11000000; echo end"])
    assert caught.value.truncated_output.endswith("end\n")
    with pytest.raises(OSError, match="Read-only"):
        await box.write_file("/etc/new", "")
    assert (await box.exec(["sh", "-c", "/etc/passwd"])).returncode == 126
    assert await box.read_file("kept") == "a\r\nb"


def evaluate(sandbox, folder, monkeypatch):
    """Two samples at once, with a scripted model that repeats what its tool printed."""

    def reply(messages, *_):
        if messages[-1].role == "tool":
            output = ModelOutput.from_content("mockllm", messages[-1].text)
        else:
            output = ModelOutput.for_tool_call(
                "mockllm", "bash", {"command": "id -u; ls -A; cat *"}
            )
        output.usage = ModelUsage()  # or the mock would fetch a tokenizer
        return output

    monkeypatch.setenv("XDG_DATA_HOME", str(folder))
    samples = [
        Sample(
            input="Look around.",
            target=f"10001\n{name}\nmade\nfirst second",
            files={name: "first "},
            setup="#!/bin/bash\necho second > made\n",
        )
        for name in ("a.given", "b.given")
    ]
    task = inspect_ai.Task(
        samples, solver=[use_tools(bash()), generate()], scorer=includes(), sandbox=sandbox
    )
    model = get_model("mockllm/model", custom_outputs=reply)
    (log,) = inspect_ai.eval(
        task, model=model, log_dir=str(folder), display="none", ctl_server=False
    )
    assert (log.status, log.error) == ("success", None)
    assert [sample.output.completion.strip() for sample in log.samples] == [
        sample.target for sample in samples
    ]


def test_an_evaluation_on_a_pool_of_its_own(tmp_path, monkeypatch):
    evaluate("kernelpool", tmp_path, monkeypatch)
    assert None not in KernelpoolSandbox._pools


def test_an_evaluation_on_a_service(server, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELPOOL_TOKEN", server.token)
    before = server.stats().leases
    evaluate(("kernelpool", server.url), tmp_path, monkeypatch)
    assert server.stats().leases == before + 2
