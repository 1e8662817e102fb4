"""What the host tells a sandbox as it starts."""

from __future__ import annotations

from typing import TypedDict


class Config(TypedDict):
    workspace: str
    on_disk: bool
    env: dict[str, str]
    memory: int
    threads: int  # for numerical libraries, which would otherwise count the host's cores
    output: int
    rich_output: int
    max_outputs: int
    max_files: int
    max_path: int
    max_body: int
    max_tunnels: int
    proxy: bool
    no_proxy: str
    packages: str  # where pip installs, or empty
    heartbeat: int  # seconds of silence after which the host counts as gone; 0 for never


class Order(TypedDict):
    """What the host tells the template of a startup snapshot."""

    config: Config
    preload: list[str]
    folders: list[str]  # those that can be written
    boot_id: str
    path: str  # where a copy has the snapshot
    marker: str  # what the template must find there
