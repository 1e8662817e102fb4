"""Every route, tried on one tenant's things with another tenant's token.

The routes come from the routers. A new one that needs a body or an id fails here until it is given
one below, since each request must also succeed for the owner.
"""

import json
import re
import struct

import pytest
from fastapi import FastAPI
from fastapi.routing import iter_route_contexts
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect as open_websocket

from kernelpool.server import v1
from kernelpool.server.app import FRONTENDS
from kernelpool.server.e2b.sandboxes import SANDBOX_PATHS
from kernelpool.server.mcp.tools import TOOLS
from support.server import Server, mcp_connection

OWNER, OTHER = "token-of-the-owner", "token-of-the-other"
SECRET = "only_the_owner_knows"
FILL = f"{SECRET} = open('f', 'w').write('{SECRET}'); open('g', 'w').close(); print('{SECRET}')"
CONNECT = {"Content-Type": "application/connect+json"}

# Which of the owner's ids a path's {id} takes.
IDS = {
    "/jobs/": "job",
    "/processes/": "process",
    "/contexts/": "context",
    "/sandboxes/": "sandbox",
    "/templates/": "snapshot",
    "/api/kernels/": "kernel",
}
# They only refuse, or give what is the same for everyone. A link's one credential is its signature.
NOBODYS = r"/\{path\}$(?<!/files/\{path\})|^/api/kernelspecs/|\{link\}"
# What the owner's own request destroys goes last, in this order.
LAST = [
    "CloseStdin",
    "SendSignal|/kill",
    "/Remove|DELETE .*/files/",
    "DELETE .*/contexts/",
    "/reset",
    "/pause",
    "DELETE",
]


def enveloped(message):
    body = json.dumps(message).encode()
    return {"content": struct.pack(">BI", 0, len(body)) + body, "headers": CONNECT}


def arguments_for(route, ids):
    process, data = {"process": {"pid": ids["pid"]}}, {"input": {"stdin": "eAo="}}
    samples = {
        "/(run|jobs|execute)$": {"json": {"code": "print(open('f').read())"}},
        "POST .*/(exec|processes)$": {"json": {"command": "cat f"}},
        "POST .*/links$": {"json": {"path": "f"}},
        "PUT .*/files/|/stdin$": {"content": SECRET},
        " /files$": {"params": {"path": "f"}, "content": SECRET},
        "/timeout$": {"json": {"timeout": 600}},
        "/Stat$": {"json": {"path": "f"}},
        "/(MakeDir|Remove)$": {"json": {"path": "folder"}},
        "/Move$": {"json": {"source": "g", "destination": "h"}},
        "/Start$": enveloped({"process": {"cmd": "cat", "args": ["f"]}}),
        "/Connect$": enveloped(process),
        "/StreamInput$": enveloped({"start": process}),
        "/SendInput$": {"json": process | data},
        "/SendSignal$": {"json": process | {"signal": "SIGNAL_SIGKILL"}},
        "/CloseStdin$": {"json": process},
        "^(POST|PUT)": {"json": {}},
    }
    return next((each for pattern, each in samples.items() if re.search(pattern, route)), {})


@pytest.fixture(scope="module")
def server(pool_options, tmp_path_factory):
    """The other tenant's one slot is taken, so a route that makes a session is refused."""
    tenants = {"owner": {"tokens": [OWNER]}, "other": {"tokens": [OTHER], "max_sessions": 1}}
    options = {"max_sessions": 12, "max_waiting": 0, "store": tmp_path_factory.mktemp("a") / "b"}
    with Server([], tenants=tenants, **pool_options | options) as server:
        with server.client(OTHER) as http:
            http.post("/v1/sessions", json={"key": "mine"}).raise_for_status()
        yield server


def routes_of(service):
    apps = [frontend(service).app for frontend in FRONTENDS]
    assert sum(not isinstance(app, FastAPI) for app in apps) == 2  # /v1's wrapper, and /mcp
    found = {
        f"{method} {route.path_format}"
        for app in (v1.api_of(service), *apps)
        if isinstance(app, FastAPI)
        for route in iter_route_contexts(app.routes)
        for method in route.methods or ["WEBSOCKET"]
        if not re.search(NOBODYS, route.path_format)
    }

    def place(route):
        return next((n for n, pattern in enumerate(LAST) if re.search(pattern, route)), -1)

    return sorted(found, key=lambda route: (place(route), route))


def make_things(http):
    """The ids of one of everything. E2B's sandbox and /v1's session each have their own."""

    def post(path, **body):
        return http.post(path, json=body).raise_for_status().json()

    def fill(key):
        session = f"/v1/sessions/{key}"
        job = post(f"{session}/jobs", code=FILL)["id"]
        assert SECRET in (reply := http.get(f"{session}/jobs/{job}?wait=30").text), reply
        process = post(f"{session}/processes", command="cat f; cat; sleep 600")
        context = post(f"{session}/contexts")["id"]
        return {
            "key": key,
            "job": job,
            "context": context,
            "process": process["id"],
            "pid": process["pid"],
        }

    sandbox = post("/sandboxes", metadata={"note": SECRET}, timeout=600)["sandboxID"]
    shared = {"sandbox": sandbox, "kernel": post("/api/kernels")["id"]}
    post("/v1/sessions", key="owners-chat", metadata={"note": SECRET})
    in_e2b = fill(sandbox)
    shared["snapshot"] = post(f"/sandboxes/{sandbox}/snapshots")["snapshotID"]
    return shared | fill("owners-chat"), shared | in_e2b


def send(server, http, route, ids):
    """The reply's status and body."""
    method, path = route.split()
    if "{id}" in path:
        path = path.replace("{id}", next(ids[name] for part, name in IDS.items() if part in path))
    path = path.format(key=ids["key"], path="f")
    if method == "WEBSOCKET":
        try:
            url = f"ws://127.0.0.1:{server.port}{path}"
            credentials = {"Authorization": http.headers["Authorization"]}
            with open_websocket(url, additional_headers=credentials, proxy=None):
                return 101, ""
        except InvalidStatus as refusal:
            return refusal.response.status_code, ""
    options = arguments_for(route, ids)
    headers = options.pop("headers", {}) | {"E2b-Sandbox-Id": ids["sandbox"]}
    with http.stream(method, path, headers=headers, **options) as reply:
        is_endless = route.endswith("/Connect")
        body = next(reply.iter_bytes()) if is_endless else reply.read()
    return reply.status_code, body.decode(errors="replace")


def without(ids, reply):
    status, text = reply
    for id in sorted(map(str, ids.values()), key=len, reverse=True):
        text = text.replace(id, "ID") if len(id) > 4 else text
    return status, text[text.find("{") :]


def test_no_route_reaches_another_tenants_things(server):
    routes = routes_of(server.service)
    addressed = [r for r in routes if "{" in r or r.split()[1].startswith(SANDBOX_PATHS)]
    assert len(addressed) > 50
    with server.client(OWNER) as owner, server.client(OTHER) as other:
        in_v1, in_e2b = make_things(owner)
        before = owner.get("/v1/pool").json()["usage"]

        for route in routes:
            ids = in_v1 if " /v1/" in route else in_e2b
            made_up = {name: f"{id}0" if isinstance(id, str) else id for name, id in ids.items()}
            # The key as the owner has it, as the pool has it, and the other's own with these ids.
            keys = [
                ids["key"],
                f"owner%2F{ids['key']}",
                *["mine"] * ("{key}/" in route and "{id}" in route),
            ]
            for key in keys:
                reply = send(server, other, route, ids | {"key": key})
                assert SECRET not in reply[1], route
                if route not in addressed:
                    assert not [id for id in ids.values() if len(str(id)) > 9 and id in reply[1]]
                    continue
                assert reply[0] >= 400 or '"error"' in reply[1], route
                if "%" not in key:
                    missing = made_up | ({"key": key} if key == "mine" else {})
                    absent = send(server, other, route, missing)
                    assert without(ids, reply) == without(missing, absent), route

        assert owner.get("/v1/pool").json()["usage"] == before
        for route in addressed:
            status, text = send(server, owner, route, in_v1 if " /v1/" in route else in_e2b)
            assert status < 400 and '"error":{' not in text, (route, text)


def test_no_mcp_tool_or_connection_reaches_another_tenants_session(server):
    samples = {"code": "print(open('f').read())", "command": "cat f", "path": "f", "content": "x"}
    with server.client(OWNER) as owner, server.client(OTHER) as other:
        owners = mcp_connection(owner)
        assert SECRET in owners("run_python", code=FILL).text
        for method in ("POST", "GET", "DELETE"):
            ping = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
            assert (
                other.request(method, "/mcp", json=ping, headers=owners.headers).status_code == 404
            )

        names = [row["name"] for row in owner.get("/v1/sessions").json()["sessions"]]
        other.params = {"session": next(name for name in names if name.startswith("mcp-"))}
        others = mcp_connection(other)
        for name, tool in TOOLS.items():
            required = tool.model_json_schema().get("required", ())
            reply = others(name, **{field: samples[field] for field in required})
            assert "tenant 'other'" in reply.text, name
        assert SECRET in owners("read_file", path="f").text
