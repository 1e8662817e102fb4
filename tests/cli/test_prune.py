import sys


def test_prune_removes_old_stopped_sandboxes_and_nothing_else(
    cli, own_daemon, make_pool, monkeypatch, tmp_path
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    client = own_daemon.client
    leftover = client.create_container(own_daemon.image, "true", labels=["kernelpool"])["Id"]
    stranger = client.create_container(own_daemon.image, "true")["Id"]
    with make_pool(warm=0) as pool, pool.lease() as session:
        assert cli("prune") == (
            0,
            "Removed 0 leftovers.\n",
            "",
        )  # its owner may be about to start it

        monkeypatch.setattr(sys.modules["kernelpool.backends.docker.sweep"], "GRACE_SECONDS", -5)
        code, out, _ = cli("prune")
        assert code == 0 and leftover in out
        assert session.run("1").state == "kept"
    assert own_daemon.containers() == [stranger]
    client.remove_container(stranger)
