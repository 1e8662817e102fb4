import pytest

from support.cells import GATED, SLEEP, evaluate, value_of


def text_of(outputs):
    return "".join(output.get("text", "") for output in outputs)


def test_job_is_polled_resumed_and_awaited_through_another_handle(shared_session):
    first = shared_session.submit(GATED + "print('finished'); 6 * 7")
    seen = [next(first.outputs())]

    job = shared_session.job(first.id)
    assert not job.done()
    with pytest.raises(TimeoutError, match="It goes on"):
        job.result(timeout=0.01)
    seen += job.outputs(1, follow=False)
    shared_session.files.write("go", "")
    seen += job.outputs(since=len(seen))

    assert text_of(seen) == "started\nfinished\n"
    assert seen[-1]["data"] == {"text/plain": "42"}
    assert value_of(job.result()) == 42
    later = shared_session.job(first.id)
    assert (later.done(), later.result(0), list(later.outputs())) == (True, job.result(), seen)
    assert shared_session.jobs()[-1] == job.id


def test_cancel_interrupts_a_running_job_and_dequeues_a_waiting_one(shared_session):
    running = shared_session.submit("kept = 1\n" + SLEEP)
    waiting = shared_session.submit("kept = 2")
    next(running.outputs())

    waiting.cancel()
    assert "before it began" in waiting.result().notice
    assert not running.done()
    running.cancel()
    assert (running.result().status, running.result().state) == ("interrupted", "kept")
    running.cancel()
    assert evaluate(shared_session, "kept") == 1


def test_idempotency_key_runs_a_cell_once(shared_session):
    shared_session.run("count = 0")
    jobs = [shared_session.submit("count += 1; count", idempotency_key="one") for _ in range(2)]
    assert [value_of(job.result()) for job in jobs] == [1, 1]
    assert shared_session.submit("count += 1; count", idempotency_key="one").id == jobs[0].id
    with pytest.raises(ValueError, match="another request"):
        shared_session.submit("count = 5", idempotency_key="one")
    assert evaluate(shared_session, "count") == 1


def test_bad_input_is_named(shared_session):
    with pytest.raises(LookupError, match=r"no job '\.\./x'"):
        shared_session.job("../x")
    with pytest.raises(ValueError, match="A job's id"):
        shared_session.job(None)
    with pytest.raises(ValueError, match="idempotency key"):
        shared_session.submit("1", idempotency_key="a\r\nb")
    with pytest.raises(ValueError, match="since=-1"):
        list(shared_session.submit("1").outputs(-1))


async def test_job_with_asyncio(async_pool):
    async with await async_pool.lease() as session:
        job = await session.job((await session.submit("print('a'); 1 / 0")).id)
        kinds = [output["output_type"] async for output in job.outputs()]
        assert (kinds[0], kinds[-1]) == ("stream", "error")
        assert (await job.result()).error.name == "ZeroDivisionError"
