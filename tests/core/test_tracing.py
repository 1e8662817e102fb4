"""Spans, as OpenTelemetry's own SDK exports them."""

import subprocess
import sys

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from kernelpool import connect
from support.server import Server
from support.waiting import eventually

PRIVATE = "private-text"


@pytest.fixture
def spans(monkeypatch):
    """The exported spans so far, of one trace if its id is given."""
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)  # the public way works only once
    return lambda id=None: [
        span for span in exporter.get_finished_spans() if id in (None, span.context.trace_id)
    ]


@pytest.fixture(scope="module")
def server(pool_options, tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    with Server(**pool_options, checkpoints=True, store=store, max_sessions=1) as server:
        yield server


@pytest.fixture(params=["local", "http"])
def any_pool(request):
    if request.param == "local":
        yield request.getfixturevalue("pool")
    else:
        server = request.getfixturevalue("server")
        with connect(server.url, token=server.token) as remote:
            yield remote


def test_spans_continue_the_callers_trace_and_hold_nothing_of_the_users(any_pool, spans):
    with trace.get_tracer("test").start_as_current_span("turn") as turn:
        session = any_pool.lease(PRIVATE, env={"A": PRIVATE}, metadata={"a": PRIVATE})
        result = session.run(f"print({PRIVATE!r}); raise ValueError({PRIVATE!r})")
        session.checkpoint()
        with pytest.raises(ValueError, match=PRIVATE):
            any_pool.lease(profile=PRIVATE)
    session.close()

    found = [
        s for s in spans(turn.context.trace_id) if not s.attributes.get("kernelpool.automatic")
    ]
    names = {span.context.span_id: span.name for span in found}
    assert [(span.name, names[span.parent.span_id]) for span in found[:-1]] == [
        ("kernelpool.start", "kernelpool.lease"),
        ("kernelpool.lease", "turn"),
        ("kernelpool.cell", "turn"),
        ("kernelpool.checkpoint", "turn"),
        ("kernelpool.lease", "turn"),
    ]
    _, lease, cell, _, refused, _ = (span.attributes for span in found)
    assert (cell["kernelpool.status"], cell["kernelpool.lease"]) == (
        result.status,
        lease["kernelpool.lease"],
    )
    assert refused["error.type"] == "ValueError"
    assert [span.name for span in spans() if PRIVATE in span.to_json()] == []


def test_traceparent_header_is_continued_and_making_room_is_no_part_of_it(server, spans):
    def run(key, traceparent):
        headers = {"traceparent": traceparent}
        reply = server.http.post(f"/v1/sessions/{key}/run", json={"code": "1"}, headers=headers)
        assert reply.json()["ok"]

    def checkpoints(id):
        return [s.attributes["kernelpool.automatic"] for s in spans(id) if "checkpoint" in s.name]

    run("first", "not a trace")
    run("second", f"00-{7:032x}-{9:016x}-01")  # the pool is full, so the first goes to sleep
    eventually(lambda: checkpoints(7))
    (cell,) = [span for span in spans(7) if span.name == "kernelpool.cell"]
    assert cell.parent.span_id == 9
    assert checkpoints(7) == [True]
    assert False in checkpoints(None)
    server.http.delete("/v1/sessions/second")


def test_program_that_does_not_trace_never_imports_opentelemetry():
    script = """
import sys, kernelpool
with kernelpool.Pool(warm=1, preload=(), limits=kernelpool.Limits("512m")) as pool:
    assert pool.run("1").ok
print([name for name in sys.modules if "opentelemetry" in name])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
