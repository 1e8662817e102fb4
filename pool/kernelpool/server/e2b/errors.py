"""A refusal, in the statuses and words by which E2B's SDKs choose their exception."""

from __future__ import annotations

from starlette.responses import Response

from ..problems import Json, Problem


def unsupported(what: str, advice: str = "") -> Problem:
    # Not 404, which the SDK would report as a missing sandbox.
    return Problem(400, f"kernelpool does not support {what}. {advice}".strip())


def status_and_message(problem: Problem) -> tuple[int, str]:
    status, message = problem.status_code, problem.message
    if status == 410:
        # By this status and these words the SDK knows that a sandbox has ended.
        return 502, f"The sandbox was not found. {message}"
    if (status, problem.kind) == (502, "backend"):  # a replica has gone, and the sandbox has not
        return 503, message
    if status == 401:
        message += " E2B's SDK takes it from E2B_API_KEY. Signed URLs are not supported."
    return 507 if problem.details.get("errno") == "ENOSPC" else status, message


def render(problem: Problem) -> Response:
    status, message = status_and_message(problem)
    return Json({"code": status, "message": message}, status, problem.headers)
