"""The URLs of `download_url` and `upload_url`, which the SDK signs with the access token."""

from __future__ import annotations

import base64
import hashlib
import hmac
import re
import time

from starlette.requests import HTTPConnection

from ..problems import Problem

_OPERATIONS = {"GET": "read", "HEAD": "read", "POST": "write"}


def is_signed(request: HTTPConnection) -> bool:
    return request.scope["path"] == "/files" and "signature" in request.query_params


def check_expiry(request: HTTPConnection) -> None:
    expires = request.query_params.get("signature_expiration", "")
    if re.fullmatch("[0-9]{1,12}", expires) and time.time() >= int(expires):
        raise Problem(401, "This link has expired. Ask for a new one.")


def is_signed_with(request: HTTPConnection, method: str, access_token: str) -> bool:
    query, operation = request.query_params, _OPERATIONS.get(method)
    user, expires = query.get("username", ""), query.get("signature_expiration")
    # With a colon in the user, the same signed text could be read as another path and operation.
    if not operation or ":" in user or not re.fullmatch("[0-9]{0,12}", expires or ""):
        return False
    text = ":".join([query.get("path", ""), operation, user, access_token])
    digest = hashlib.sha256((f"{text}:{expires}" if expires else text).encode()).digest()
    expected = b"v1_" + base64.b64encode(digest).rstrip(b"=")
    return hmac.compare_digest(expected, query["signature"].encode())
