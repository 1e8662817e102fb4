"""The S3 calls that the store makes. Each blocks, and fails with an OSError that has the cause."""

from __future__ import annotations

import contextlib
import errno
import html
import os
import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError
from obstore.store import S3Store

from ...text import one_line

if TYPE_CHECKING:
    from obstore import PutMode

A = TypeVar("A")
T = TypeVar("T")

ABSENT = ""  # as the ETag of a conditional write: there must be no such object
_AT_ONCE = 16
_REPEATS = 2


class Conflict(OSError):
    """The object is not as a conditional write expected. A retry can meet its own first try."""


class Listed(NamedTuple):
    name: str  # below the folder that was listed
    etag: str
    size: int
    modified: float


class S3:
    """Its endpoint, region and credentials come from the AWS_* environment variables."""

    def __init__(self, url: str, seconds: float, retries: int) -> None:
        _check_environment()
        with _with_cause():
            self._store = S3Store.from_url(
                url,
                client_options={
                    "allow_http": True,  # only an endpoint that says http:// is reached that way
                    "connect_timeout": timedelta(seconds=min(seconds, 3)),
                    "timeout": timedelta(seconds=seconds),
                },
                retry_config={"max_retries": retries, "retry_timeout": timedelta(seconds=5)},
            )

    def get(self, name: str) -> tuple[bytes, str]:
        """With its ETag. If there is none, nothing and ABSENT."""
        with contextlib.suppress(FileNotFoundError), _with_cause():
            reply = self._store.get(name)
            etag = reply.meta["e_tag"] or ABSENT
            return bytes(reply.bytes()), etag
        return b"", ABSENT

    def put(self, name: str, data: bytes, etag: str | None = None) -> str:
        """The new ETag. With `etag` it raises Conflict unless that is the object's."""
        mode: PutMode = "overwrite" if etag is None else {"e_tag": etag} if etag else "create"
        put = partial(self._store.put, name, data, mode=mode, use_multipart=False)
        return _write(put)["e_tag"] or ABSENT

    def delete(self, *names: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            if names:
                _write(partial(self._store.delete, names))

    def list(self, folder: str) -> Iterator[Listed]:
        with _with_cause():
            for page in self._store.list(folder, chunk_size=1000):
                for each in page:
                    name, etag = each["path"][len(folder) + 1 :], each["e_tag"] or ABSENT
                    yield Listed(name, etag, each["size"], each["last_modified"].timestamp())

    def honours_conditions(self) -> bool:
        name = f"probes/{secrets.token_hex(8)}"
        first = self.put(name, b"first")
        try:
            self.put(name, b"second", first)
        except Conflict:
            return self.get(name)[0] == b"second" and self._refuses(name, first)
        else:
            return self._refuses(name, first)
        finally:
            self.delete(name)

    def _refuses(self, name: str, outdated: str) -> bool:
        for etag in (ABSENT, outdated):
            with contextlib.suppress(Conflict):
                self.put(name, b"third", etag)
                return False
        return True


def _check_environment() -> None:
    """obstore panics at these, with no word of the variable."""
    for name, value in os.environ.items():
        if re.fullmatch("AWS_ENDPOINT(_URL(_S3)?)?", name):
            if not re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w./-]*)?", value, re.A):
                raise ValueError(f"{name} must be like https://s3.example.com:9000.")
        elif re.fullmatch(r"AWS_(\w*REGION|\w*ACCESS_KEY\w*|SESSION_TOKEN)", name) and (
            value != value.strip() or not value.isprintable()
        ):
            raise ValueError(f"{name} has a line break, or a space at its end or start.")


def in_parallel(call: Callable[[A], T], items: Iterable[A]) -> Iterator[T]:
    """As `map`, for many small requests."""
    rest = iter(items)
    with ThreadPoolExecutor(_AT_ONCE, "kernelpool-s3") as threads:
        while some := list(islice(rest, 16 * _AT_ONCE)):
            yield from threads.map(call, some)


def _write(request: Callable[[], T]) -> T:
    """MinIO closes a connection after it refuses a condition, which fails the next request on it.
    obstore then repeats only a read, but the store's writes can all be repeated."""
    with _with_cause():
        for _ in range(_REPEATS):
            try:
                return request()
            except BaseError as error:
                if "kind: Interrupted" not in str(error):
                    raise
        return request()


@contextlib.contextmanager
def _with_cause() -> Iterator[None]:
    try:
        yield
    except (AlreadyExistsError, PreconditionError):
        raise Conflict(errno.EBUSY, "another write came between") from None
    except (BaseError, OSError) as error:
        # obstore takes a missing bucket for a missing object.
        is_missing = isinstance(error, FileNotFoundError) and "NoSuchBucket" not in str(error)
        raise OSError(errno.ENOENT if is_missing else errno.EIO, _cause(str(error))) from error


def _cause(text: str) -> str:
    """obstore's message is a page long: the request, S3's reply, and then the chain of causes.

    This leaves out the request and its time: a session's notice has the cause, once for each text.
    """
    if said := re.search(r"<Code>(.*?)</Code>\s*<Message>(.*?)\.?</Message>", text, re.S):
        return one_line(html.unescape(f"S3 answered {said[1]}: {said[2]}"), 300)
    if re.search(r"latest/api/token|latest/meta-data", text):
        return "no AWS credentials were found"
    if "TimedOut" in text:
        return "S3 did not answer in time"
    if "InvalidContentType" in text:
        return "its endpoint begins with https://, but the server does not speak TLS"
    if inner := re.findall(r'(?:message|error): "(.*)"', text):
        return one_line(f"S3 could not be reached ({inner[-1]})", 300)
    if certificate := re.search(r"InvalidCertificate\(\s*(\w+)", text):
        return f"S3's TLS certificate is not trusted ({certificate[1]})"
    if status := re.search(r"non-2xx status code: (\d+[\w ]*)", text):
        return f"S3 answered {status[1]}"
    if "HTTP error: " in text:
        return "the connection to S3 broke"
    return one_line(text.partition("\n")[0].rstrip(": ."), 300)
