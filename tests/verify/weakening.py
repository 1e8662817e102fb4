"""Disables restrictions on real containers. The product has no setting for that."""

from kernelpool.backends.docker import restrictions


def change_containers(monkeypatch, change):
    """Has `change(config, host_config)` edit each container on its way to the daemon."""
    intact = restrictions.container_config

    def container_config(*arguments, **keywords):
        config = intact(*arguments, **keywords)
        change(config, config["HostConfig"])
        return config

    monkeypatch.setattr(restrictions, "container_config", container_config)
