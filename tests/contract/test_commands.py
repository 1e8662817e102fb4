import pytest

from support.cells import GATED, detached, evaluate, running


def text_of(outputs):
    return "".join(output["text"] for output in outputs)


def test_command_gets_its_input_folder_and_environment(shared_session):
    shared_session.files.write("sub dir/a", "")
    seen = []
    result = shared_session.exec(
        'pwd; echo "$GREETING $WHO" >&2; cat > copy; exit 3',
        stdin=bytes(range(256)) * 5000,
        cwd="sub dir",
        env={"WHO": "$(you)"},
        on_output=seen.append,
    )
    assert (result.status, result.exit_code) == ("error", 3)
    assert (result.stdout, result.stderr) == ("/workspace/sub dir\n", "hello $(you)\n")
    assert sorted(text_of(seen)) == sorted(result.stdout + result.stderr)
    assert [(f.path, f.size) for f in result.files] == [("sub dir/copy", 256 * 5000)]
    assert shared_session.files.read("sub dir/copy") == bytes(range(256)) * 5000
    assert shared_session.exec(["printf", "%s|", "a b", "$HOME"]).stdout == "a b|$HOME|"
    with pytest.raises(FileNotFoundError, match="cwd"):
        shared_session.exec("true", cwd="nowhere")


def test_deadline_ends_all_descendants_and_leaves_the_running_cell_alone(shared_session):
    cell = running(shared_session, "kept = 1" + GATED)
    result = shared_session.exec(f"{detached(987)} && echo begun; sleep 987", timeout=2)
    left = shared_session.exec("cat /proc/[0-9]*/cmdline; touch go")

    assert (result.status, result.exit_code, result.state) == ("timeout", 124, "kept")
    assert "2 s limit" in result.notice
    assert "python" in left.stdout and "987" not in left.stdout
    assert cell.result().ok and evaluate(shared_session, "kept") == 1


def test_background_process_is_written_to_read_twice_and_signalled(shared_session):
    process = shared_session.spawn("echo $$; cat; trap 'exit 7' TERM; echo end; sleep 987 & wait")
    outputs = process.outputs()
    assert next(outputs)["text"] == f"{process.pid}\n"
    process.write("é")
    assert next(outputs)["text"] == "é"
    process.close_stdin()
    assert next(outputs)["text"] == "end\n"
    with pytest.raises(BrokenPipeError):
        process.write("more")
    with pytest.raises(TimeoutError):
        process.wait(0.01)

    again = shared_session.processes()[-1]
    again.kill(15)
    assert (process.wait().exit_code, list(outputs)) == (7, [])
    assert text_of(again.outputs()) == again.wait().stdout == f"{process.pid}\néend\n"


def test_further_kernels_keep_their_own_variables(pool):
    with pool.lease() as session:
        session.run("x = 'main'")
        assert session.run("x=bash; echo $GREETING > note", language="bash").files[0].path == "note"
        result = session.run("echo $x; cat note; echo oops >&2; (exit 4)", language="bash")
        assert (result.stdout, result.stderr, result.exit_code) == ("bash\nhello\n", "oops\n", 4)

        with session.context("bash", cwd="/tmp") as context:
            assert context.run("echo $PWD $x").stdout == "/tmp\n"
            assert [each.id for each in session.contexts()] == ["bash", context.id]
        with pytest.raises(LookupError, match="no context"):
            context.run("true")
        with pytest.raises(ValueError, match=r"it has bash, python. .*--with deno"):
            session.run("1", language="js")
        assert evaluate(session, "x") == "main"
