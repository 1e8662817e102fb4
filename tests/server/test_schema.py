"""Generated requests, valid and not, against the OpenAPI description."""

import hypothesis
import pytest
import schemathesis
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from kernelpool import Profile
from support.server import TOKEN, Server

HEADERS = {"Authorization": f"Bearer {TOKEN}"}


def has_a_request_id(_, response, __):
    assert response.headers["x-request-id"]


CHECKS = [
    has_a_request_id,
    not_a_server_error,
    status_code_conformance,
    content_type_conformance,
    response_schema_conformance,
]
# Each success of these starts a sandbox, or ends the one that the others need.
COSTLY = ("/v1/run", "/v1/sessions/{key}/reset", "/v1/sessions/{key}")


@pytest.fixture(scope="module")
def server(pool_options):
    """With a quota of one, and that taken, a generated key is refused and costs no sandbox."""
    tenants = {"acme": {"tokens": [TOKEN], "max_sessions": 1, "max_timeout": 30}}
    options = {"warm": 0, "max_waiting": 0, "profiles": {"barred": Profile(warm=0)}}
    with Server([], tenants=tenants, **pool_options | options) as server:
        with server.client(TOKEN) as http:
            http.put("/v1/sessions/live/files/sales.csv", content=b"a,b").raise_for_status()
        yield server


def test_no_request_gets_a_500_and_every_reply_is_as_described(server):
    schema = schemathesis.openapi.from_url(f"{server.url}/openapi.json", headers=HEADERS)
    operations = [found.ok() for found in schema.get_all_operations()]
    statuses = {}
    for operation in operations:
        cases = operation.as_strategy()
        if operation.body:
            cases |= operation.as_strategy(generation_mode=schemathesis.GenerationMode.NEGATIVE)

        @hypothesis.seed(1)
        @hypothesis.settings(
            max_examples=20,
            deadline=None,
            database=None,
            phases=[hypothesis.Phase.generate],
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(case=cases)
        def send(case):
            replies = [case.call_and_validate(headers=HEADERS, checks=CHECKS, timeout=120)]
            if "{key}" in case.path and case.path not in COSTLY:
                case.path_parameters["key"] = "live"
                replies += [case.call_and_validate(headers=HEADERS, checks=CHECKS, timeout=120)]
            statuses.setdefault(case.operation.label, set()).update(r.status_code for r in replies)

        send()
    for path, body, status in [
        ("/v1/sessions", {"profile": "barred"}, 403),
        ("/v1/sessions", {"key": "live", "metadata": {"a": "b"}}, 400),
        ("/v1/run", {"code": "1", "timeout": 31}, 413),
    ]:
        case = schema[path]["POST"].Case(body=body, media_type="application/json")
        assert case.call_and_validate(headers=HEADERS, checks=CHECKS).status_code == status
    assert len(statuses) == len(operations) >= 19
    assert {200, 422, 429} <= statuses["POST /v1/sessions/{key}/run"]
    assert 204 in statuses["PUT /v1/sessions/{key}/files/{path}"]
