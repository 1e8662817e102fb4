# Podman 5 with crun, and no Docker: as root, and as a user with no rights.

packages=podman,crun,apparmor,uidmap,dbus-user-session,libpam-systemd

provide() {
    lend_python
    lend_image
}

as_user() { setpriv --reuid=1000 --regid=1000 --init-groups env HOME=/home/tester USER=tester LOGNAME=tester \
    XDG_RUNTIME_DIR=/run/user/1000 "$@"; }

prepare() {
    kernelpool apparmor >/etc/apparmor.d/kernelpool
    apparmor_parser --replace /etc/apparmor.d/kernelpool
    systemctl start podman.socket
    mount --mkdir -o ro /dev/vdb /mnt/root
    DOCKER_HOST=unix:///run/podman/podman.sock adopt_image /mnt/root

    useradd --create-home --uid 1000 tester
    # With the owners that the files would have if the user had loaded them.
    mount --mkdir -o "ro,X-mount.idmap=b:0:1000:1 b:1:100000:65536" /dev/vdb /mnt/user
    systemctl start user@1000
    as_user systemctl --user start podman.socket
    DOCKER_HOST=unix:///run/user/1000/podman/podman.sock adopt_image /mnt/user
}

check() {
    local status=0 tests=(python -m pytest -v "$lane"/check_*.py "${contract[@]}")
    as_user kernelpool doctor || status=1
    DOCKER_HOST=unix:///run/user/1000/podman/podman.sock as_user "${tests[@]}" || status=1
    kernelpool doctor || status=1
    DOCKER_HOST=unix:///run/podman/podman.sock "${tests[@]}" || status=1
    return $status
}
