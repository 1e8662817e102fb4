"""The one object that says who owns a key and what it holds. It does no I/O but to read blobs."""

from __future__ import annotations

import errno
import json
import re
from dataclasses import dataclass, field

from ...session.recovery.record import Status
from ..head import Head, made_up_lease
from .s3 import ABSENT, S3, in_parallel

VERSION = 1
KEYS, BLOBS = "keys", "blobs"
OBJECT = re.compile(r"\d+-[0-9a-f]+")  # a blob's: the epoch that wrote it, and a random part

_ENTRY = re.compile(rb"kernelpool bucket (\d{1,9})\n(.*?)\n(.*)", re.S)


class Unreadable(OSError):
    pass


@dataclass(frozen=True)
class Entry:
    epoch: int = 0  # it rises with each owner
    serial: int = 0  # and this with each write, so that no ETag comes twice
    owner: str = ""  # a pool's id
    status: Status | None = None  # None: the key has no session
    saved_at: float = 0
    gone: str | None = None  # the reason, if its last state went and nobody closed it
    blobs: dict[str, str] = field(default_factory=dict)  # each one's object, by its SHA-256
    jobs: dict[str, tuple[str, int]] = field(default_factory=dict)  # each one's object and size
    manifest: bytes = b""

    @property
    def objects(self) -> set[str]:
        return {*self.blobs.values(), *(name for name, _ in self.jobs.values())}

    def encode(self) -> bytes:
        fields = {name: value for name, value in vars(self).items() if name != "manifest"}
        return b"kernelpool bucket %d\n%b\n%b" % (
            VERSION,
            json.dumps(fields).encode(),
            self.manifest,
        )

    @classmethod
    def read(cls, s3: S3, home: str) -> tuple[Entry, str]:
        """With its ETag. One that cannot be read is never written over: it may have an owner."""
        data, etag = s3.get(name := f"{KEYS}/{home}")
        if etag == ABSENT:
            return cls(), etag
        match = _ENTRY.fullmatch(data)
        if match and int(match[1]) > VERSION:
            why = f"is of bucket format {int(match[1])}, which needs a newer kernelpool"
            raise Unreadable(errno.EIO, f"{name} {why}")
        try:
            if match:
                return cls._parse(match[2], match[3]), etag
        except (ValueError, TypeError, LookupError, AttributeError):
            pass
        raise Unreadable(errno.EIO, f"{name} is corrupt; delete it to use its key again")

    @classmethod
    def _parse(cls, line: bytes, manifest: bytes) -> Entry:
        fields = json.loads(line)
        entry = cls(
            int(fields["epoch"]),
            int(fields["serial"]),
            fields["owner"],
            fields["status"],
            float(fields["saved_at"]),
            fields["gone"],
            dict(fields["blobs"]),
            {id: (name, int(size)) for id, (name, size) in fields["jobs"].items()},
            manifest,
        )
        # These become parts of objects' names.
        if not (re.fullmatch(r"[\w-]*", entry.owner) and all(map(OBJECT.fullmatch, entry.objects))):
            raise ValueError
        if entry.status not in (None, "asleep", "awake", "unsaved"):
            raise ValueError
        return entry

    def head(self, contents: BucketContents) -> Head | None:
        if not self.status:
            return None
        if self.manifest:
            return Head.of(contents.home, self.manifest, self.status, self.saved_at, contents)
        return Head(
            made_up_lease(contents.home, self.saved_at), self.status, self.saved_at, contents
        )


class BucketContents:
    """A key's owner keeps `blobs` and `job_objects` up to date."""

    def __init__(self, s3: S3, url: str, home: str, entry: Entry) -> None:
        self.home = home
        self.blobs, self.job_objects = dict(entry.blobs), entry.jobs
        self._s3, self._url = s3, url

    def path(self, name: str) -> str:
        return f"{BLOBS}/{self.home}/{name}"

    def where(self, name: str) -> str:
        path = self.path(self.blobs[name]) if name in self.blobs else f"{KEYS}/{self.home}"
        return f"{self._url}/{path}"

    def blob(self, name: str) -> bytes:
        data, etag = (
            self._s3.get(self.path(self.blobs[name])) if name in self.blobs else (b"", ABSENT)
        )
        if etag == ABSENT:
            raise FileNotFoundError(name)
        return data

    def jobs(self) -> dict[str, bytes]:
        jobs = self.job_objects
        records = in_parallel(self._s3.get, (self.path(name) for name, _ in jobs.values()))
        return {id: data for id, (data, _) in zip(jobs, records, strict=True)}
