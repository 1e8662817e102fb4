"""What only a store in a bucket has. tests/checkpoints has what it shares with a folder."""

import contextlib
import http.server
import logging
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kernelpool import BackendError, Closed, Limits, Pool
from kernelpool.cli import main
from kernelpool.config import Settings
from kernelpool.errors import KeyInUse
from kernelpool.store.bucket import Bucket, members, storage
from kernelpool.store.bucket.s3 import S3
from kernelpool.store.head import home_of
from support import s3
from support.cells import GATED, running
from support.proxy import Proxy
from support.stores import BucketObjects
from support.waiting import eventually

HOME = home_of("a")
SAMPLES = Path(__file__).parents[1] / "checkpoints"


@pytest.fixture
def objects(minio, bucket):
    return BucketObjects(minio, bucket)


@pytest.fixture
def open_pool(make_pool, bucket):
    return lambda **options: make_pool(**{"store": bucket, "checkpoints": True} | options)


@pytest.fixture
def way(minio):
    with Proxy(minio.address) as proxy:
        yield proxy


@contextlib.contextmanager
def through(proxy):
    """What opens meanwhile reaches S3 through this."""
    with pytest.MonkeyPatch.context() as patch:
        s3.use(patch, proxy.address)
        yield


@pytest.fixture
def open_bucket(bucket, monkeypatch):
    """The store alone, with no sandboxes, and so with less need of a long expiry."""
    monkeypatch.setattr(members, "EXPIRY_SECONDS", 4)
    with contextlib.ExitStack() as stack:

        def open_one(**settings):
            (opened := Bucket(Settings(store=bucket, **settings))).open()
            stack.callback(opened.leave)
            return opened

        yield open_one


def test_of_pools_that_race_for_a_key_one_wins_and_the_epoch_rises(open_bucket, objects):
    def claim(pool):
        with contextlib.suppress(KeyInUse):
            return pool.claim(HOME, wait=False)

    pools = [open_bucket() for _ in range(6)]
    with ThreadPoolExecutor(6) as threads:
        for epoch in range(1, 21):
            (winner,) = filter(None, list(threads.map(claim, pools)))
            assert objects.entry(HOME)[0]["epoch"] == epoch
            winner.close()


def test_write_that_arrives_after_its_key_has_passed_on_is_refused(open_bucket, way, objects):
    with through(way):
        former = open_bucket().claim(HOME)
    former.mark("awake")
    other = open_bucket()
    way.flowing.clear()
    with ThreadPoolExecutor() as threads:
        late = threads.submit(former.delete)
        claim = other.claim(HOME)
        with pytest.raises(OSError):
            former.check()
        claim.save_job("job", b"the new owner's")
        assert not late.done()
        way.flowing.set()
        assert "passed to another pool" in str(late.exception())
    assert other.find(HOME).contents.jobs() == {"job": b"the new owner's"}


def test_clock_that_is_hours_off_takes_no_living_pools_key(open_bucket, monkeypatch):
    claim, real = open_bucket().claim(HOME), members.time.time
    monkeypatch.setattr(members.time, "time", lambda: real() + 5 * 3600)
    (other := open_bucket()).tidy()
    with pytest.raises(KeyInUse):
        other.claim(HOME)
    claim.mark("awake")


def test_staying_alive_writes_one_object_however_many_keys_are_held(open_bucket, objects):
    pool = open_bucket()
    claims = [pool.claim(home_of(str(number))) for number in range(50)]

    def etags():
        return {(each["path"], each["e_tag"]) for each in objects.objects.list().collect()}

    before, changed = etags(), set()
    eventually(lambda: changed.update(etags() - before) or len(changed) > 8)  # past the expiry
    assert {path for path, _ in changed} == {f"pools/{pool.members.id}"}
    for claim in claims:
        claim.check()


def test_while_s3_is_down_nothing_is_acknowledged_and_afterwards_all_goes_on(open_pool, way):
    with through(way):
        pool = open_pool()
    session = pool.lease("a")
    cell = running(session, f"x = 1{GATED}")
    way.stop()
    with pytest.raises(BackendError, match=r"s3://tests/.*Connection refused"):
        session.files.write("f", "x")
    eventually(lambda: not pool._core.store.storage.members.is_valid)
    for call in (lambda: session.run("x = 2"), session.close, lambda: pool.lease("b")):
        with pytest.raises(BackendError, match="Connection refused"):
            call()
    assert pool.run("'with no key'").ok

    way.start()
    eventually(lambda: pool._core.store.storage.members.is_valid)
    session.files.write("go", "")
    assert cell.result().ok
    pool.close()
    result = open_pool().lease("a").run("x")
    assert (result.value, result.notice) == ("1", None)


def test_pool_that_is_cut_off_gives_its_session_up_and_says_so(open_pool, way):
    with through(way):
        pool = open_pool()
    session = pool.lease("a")
    session.files.write("f", "acknowledged")
    cell = running(session)
    way.stop()

    with open_pool() as other:
        result = other.lease("a").run("x = open('f').read(); x")
    assert (result.value, result.state) == ("'acknowledged'", "restored")
    assert "stopped" in result.notice
    way.start()
    assert cell.result().state == "lost"
    assert "cut off from its store" in cell.result().notice
    with pytest.raises(Closed, match="cut off"):
        session.run("x")
    eventually(lambda: pool._core.store.storage.members.is_valid)
    assert pool.lease("a").run("x").value == "'acknowledged'"


def test_clean_up_removes_what_nothing_lists_and_no_more(open_pool, open_bucket, objects):
    with open_pool() as pool:
        pool.lease("a").files.write("f", "kept")
        pool.lease("closed").close()
    objects.objects.put("not ours", b"x")
    objects.objects.put("blobs/not ours", b"x")
    kept = objects.sizes().keys() - {f"keys/{home_of('closed')}"}
    for path in (f"blobs/{HOME}/1-ab", f"blobs/{home_of('nobody')}/1-ab", "runs/old", "probes/old"):
        objects.objects.put(path, b"x")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(storage, "_EMPTY_SECONDS", -5)
        (tidier := open_bucket()).tidy()
    tidier.leave()
    assert objects.sizes().keys() == kept
    assert open_pool().get("a").files.read("f") == b"kept"


def test_clean_up_leaves_what_a_session_on_disk_still_reads_its_files_from(open_pool):
    with open_pool(limits=Limits(disk="64m")) as pool:
        pool.lease("a").run("for name in 'abc': open(name, 'w').write(name)")
    with open_pool(limits=Limits(disk="64m")) as pool:
        files = pool.lease("a").files
        files.write("a", "first")  # which unlists the blob that the three shared
        pool._core.store.storage.tidy()
        files.write("a", "second")
    files = open_pool().get("a").files
    assert [files.read(name) for name in "abc"] == [b"second", b"b", b"c"]


def test_pool_that_leaves_the_clean_up_to_another_forgets_the_keys_it_has_let_go(open_bucket):
    _, pool = sorted([open_bucket(), open_bucket()], key=lambda each: each.members.id)
    pool.members.look()
    held = pool.claim(HOME)
    with contextlib.closing(pool.claim(home_of("b"))) as claim:
        for each in (held, claim):
            each.save_job("job", b"12345")
    pool.tidy()
    assert (dict(pool._sizes), pool._total) == ({HOME: 5}, 5)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data.replace(b"bucket 1", b"bucket 2"), "needs a newer kernelpool"),
        (lambda data: data[:30], "is corrupt"),
        (lambda data: b"", "is corrupt"),
        (lambda data: data.replace(b'"blobs": {', b'"blobs": {"a": "../../x", '), "is corrupt"),
    ],
)
def test_entry_that_cannot_be_read_is_named_and_left(damage, message, open_bucket, objects):
    pool = open_bucket()
    with contextlib.closing(pool.claim(HOME)) as claim:
        claim.mark("awake")
    objects.objects.put(path := f"keys/{HOME}", damaged := damage(objects.read(path)))
    with pytest.raises(OSError, match=f"{path} .*{message}"):
        pool.claim(HOME)
    pool.tidy()
    assert objects.read(path) == damaged


class Careless(http.server.BaseHTTPRequestHandler):
    """An S3 that takes a write whatever its `ignored` header says, as older ones do."""

    ignored, etag = "", None

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        del self.headers[self.ignored]
        if self.headers.get("If-Match", self.etag) != self.etag or (
            self.etag and "If-None-Match" in self.headers
        ):
            return self.send_error(412)
        type(self).etag = f"{self.etag}+"
        return self._reply(b"")

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self._reply(b"<DeleteResult><Deleted><Key>x</Key></Deleted></DeleteResult>")

    def _reply(self, body):
        self.send_response(200)
        self.send_header("ETag", self.etag)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.mark.parametrize("ignored", ["If-Match", "If-None-Match"])
def test_server_that_ignores_a_condition_is_refused(ignored, monkeypatch):
    handler = type("Handler", (Careless,), {"ignored": ignored})
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        s3.use(monkeypatch, server.server_address)
        with pytest.raises(ValueError, match="does not honour conditional writes"):
            Pool(store="s3://bucket", warm=0)
        server.shutdown()


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("AWS_SECRET_ACCESS_KEY", "a-wrong-secret", "S3 answered SignatureDoesNotMatch"),
        ("AWS_ACCESS_KEY_ID", "nobody", "S3 answered InvalidAccessKeyId"),
        ("AWS_ENDPOINT_URL", "http://127.0.0.1:{free}", "Connection refused"),
        ("AWS_ENDPOINT_URL", "127.0.0.1:{free}", "AWS_ENDPOINT_URL must be like"),
        ("AWS_ENDPOINT_URL", "https://127.0.0.1:{minio}", "does not speak TLS"),
        ("AWS_ACCESS_KEY_ID", "user\n", "AWS_ACCESS_KEY_ID has a line break"),
    ],
)
def test_wrong_setting_is_named(variable, value, cause, minio, bucket, monkeypatch):
    monkeypatch.setenv(variable, value.format(free=s3.free_port(), minio=minio.address[1]))
    with pytest.raises((BackendError, ValueError), match=cause) as raised:
        Pool(store=bucket, warm=0)
    assert "a-wrong-secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (b"", "the connection to S3 broke"),
        (b"HTTP/1.0 502 Bad Gateway\r\n\r\n<html>", "S3 answered 502 Bad Gateway"),
    ],
)
def test_failure_of_a_proxy_before_s3_is_named_without_its_address(reply, cause, monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(reply)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        s3.use(monkeypatch, server.server_address)
        with pytest.raises(OSError) as raised:
            S3("s3://bucket", 30, retries=0).get("name")
        server.shutdown()
    assert raised.value.strerror == cause


def test_missing_bucket_is_named(bucket):
    with pytest.raises(BackendError, match=r"s3://missing.*NoSuchBucket"):
        Pool(store="s3://missing", warm=0)


@pytest.mark.parametrize(
    "url", ["s3:/bucket", "S3://bucket", "s3://", "gs://bucket", "s3://id:key@b", "s3://abc/../x"]
)
def test_mistyped_url_does_not_become_a_folder(url):
    with pytest.raises(ValueError, match="s3://bucket/prefix"):
        Pool(store=url)


def check_frozen_sessions(open_pool, caplog):
    with open_pool(warm=0, store_expiry=None) as pool:
        assert pool.lease("asleep").notebook().cells[0].source.startswith("x = [1, 2]")
        check = "x, double(2), open('d/f.txt').read()"
        results = [pool.lease(key).run(check) for key in ("asleep", "killed")]
        assert {(r.value, r.state) for r in results} == {("([1, 2], 4, 'é')", "restored")}
        assert [bool(result.notice) for result in results] == [False, True]
    assert not [each for each in caplog.records if each.levelno >= logging.WARNING]


def test_frozen_bucket_opens_whole(open_pool, objects, caplog):
    with tarfile.open(SAMPLES / "bucket1.tar.gz") as sample:
        for member in filter(tarfile.TarInfo.isfile, sample):
            objects.objects.put(member.name, sample.extractfile(member).read())
    check_frozen_sessions(open_pool, caplog)


@pytest.mark.parametrize("version", [1, 2])
def test_frozen_folder_is_copied_whole(version, tmp_path, bucket, open_pool, caplog, capfd):
    with tarfile.open(SAMPLES / f"store{version}.tar.gz") as sample:
        sample.extractall(tmp_path, filter="data")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for said in ("Copied 2 sessions", "2 were there already"):
        assert main(["copy-store", str(tmp_path), bucket]) == 0
        assert said in capfd.readouterr().out
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert "dropped" in open_pool(warm=0).lease("dropped").run("1").notice
    check_frozen_sessions(open_pool, caplog)


def test_script_beside_a_replica_does_not_apply_its_own_expiry(open_pool, open_bucket):
    with open_pool() as pool:
        pool.lease("a").run("x = 1")
    script, replica = sorted(
        (open_bucket(store_expiry=0.001) for _ in "ab"), key=lambda b: b.members.id
    )
    replica.members.advertise(members.Address("http://127.0.0.1:1", None))
    script.members.look()
    script.tidy()
    assert replica.find(home_of("a"))
    replica.leave()
    script.members.look()
    script.tidy()
    assert not script.find(home_of("a"))


def test_copy_of_a_folder_that_is_no_store_fails(tmp_path, bucket, capfd):
    (tmp_path / "store").mkdir()
    assert main(["copy-store", str(tmp_path), bucket]) == 2
    assert "holds no session" in capfd.readouterr().err


def test_copy_names_what_it_leaves_and_overwrites_nothing(
    tmp_path, bucket, objects, open_pool, capfd
):
    with open_pool() as pool:
        pool.lease("both").run("x = 'in the bucket'")
    objects.objects.put("shared/links.secret", b"the bucket's")
    (tmp_path / "links.secret").write_text("the folder's")
    with open_pool(store=tmp_path) as pool:
        for key in ("both", "awake", "damaged"):
            pool.lease(key)
        job = pool.lease("whole").submit("6 * 7")
        job.result()
    (tmp_path / home_of("damaged") / "manifest").write_bytes(b"")
    open_pool(store=tmp_path).lease("awake")

    assert main(["copy-store", str(tmp_path), bucket]) == 1
    out, err = capfd.readouterr()
    assert "Copied 1 session" in out
    for part in ("both: The bucket has another", "awake: A pool has it", home_of("damaged")):
        assert part in err
    assert "another links.secret" in err
    assert objects.read("shared/links.secret") == b"the bucket's"
    pool = open_pool()
    assert pool.lease("both").run("x").value == "'in the bucket'"
    assert pool.lease("whole").job(job.id).result().value == "42"
