"""What a test sees of a store, and changes in it, behind the pool's back. Both kinds look alike."""

import json
import os
import shutil
import time

import pytest

#: For a test of what only a folder has, such as its disk, or of what does not depend on the store.
folder_only = pytest.mark.parametrize("store", ["folder"], indirect=True)


class FolderFiles:
    def __init__(self, path):
        self.location = path

    def homes(self):
        """What the store calls each key of which it holds anything."""
        return sorted(path.name for path in self.location.iterdir())

    def copy(self):
        """The location of another store that holds the same."""
        return shutil.copytree(self.location, self.location.with_name("copy"))

    def _blobs(self):
        return {file.name: file for file in self.location.glob("*/" + "?" * 64)}

    def blobs(self):
        """The size of each, by its SHA-256."""
        return {name: file.stat().st_size for name, file in self._blobs().items()}

    def where(self, blob):
        return str(self._blobs()[blob])

    def read_blob(self, name):
        return self._blobs()[name].read_bytes()

    def write_blob(self, name, data):
        self._blobs()[name].write_bytes(data)

    def _manifest(self, home):
        (only,) = [self.location / home / "manifest"] if home else self.location.glob("*/manifest")
        return only

    def read_manifest(self, home=None):
        return self._manifest(home).read_bytes()

    def write_manifest(self, data):
        self._manifest(None).write_bytes(data)

    def make_older(self, seconds, home=None):
        os.utime(self._manifest(home), (time.time() - seconds,) * 2)


class BucketObjects:
    def __init__(self, minio, url):
        self.location, self.objects, self._minio = url, minio.objects(url), minio

    def copy(self):
        target = self._minio.objects(url := f"{self.location}-copy")
        for path in self.sizes("keys") | self.sizes("blobs"):
            target.put(path, self.read(path))
        return url

    def sizes(self, folder=None):
        return {each["path"]: each["size"] for each in self.objects.list(folder).collect()}

    def read(self, path):
        return bytes(self.objects.get(path).bytes())

    def entry(self, home):
        _, fields, manifest = self.read(f"keys/{home}").split(b"\n", 2)
        return json.loads(fields), manifest

    def _write_entry(self, home, fields, manifest):
        parts = b"kernelpool bucket 1", json.dumps(fields).encode(), manifest
        self.objects.put(f"keys/{home}", b"\n".join(parts))

    def _entries(self):
        return {path[5:]: self.entry(path[5:])[0] for path in self.sizes("keys")}

    def homes(self):
        """A key that has nothing leaves an empty entry for a day."""
        held = {home for home, e in self._entries().items() if e["status"] or e["gone"]}
        return sorted(held | {path.split("/")[1] for path in self.sizes("blobs")})

    def _blobs(self):
        return {
            name: f"blobs/{home}/{path}"
            for home, entry in self._entries().items()
            for name, path in entry["blobs"].items()
        }

    def blobs(self):
        """One that no entry lists goes by its path."""
        names = {path: name for name, path in self._blobs().items()}
        return {names.get(path, path): size for path, size in self.sizes("blobs").items()}

    def where(self, blob):
        return f"{self.location}/{self._blobs()[blob]}"

    def read_blob(self, name):
        return self.read(self._blobs().get(name, name))

    def write_blob(self, name, data):
        self.objects.put(self._blobs()[name], data)

    def _home(self, home):
        (only,) = [home] if home else [h for h, e in self._entries().items() if e["status"]]
        return only

    def read_manifest(self, home=None):
        return self.entry(self._home(home))[1]

    def write_manifest(self, data):
        self._write_entry(home := self._home(None), self.entry(home)[0], data)

    def make_older(self, seconds, home=None):
        fields, manifest = self.entry(home := self._home(home))
        self._write_entry(home, fields | {"saved_at": time.time() - seconds}, manifest)
