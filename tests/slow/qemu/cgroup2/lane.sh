# Docker 26 and the embedded backend, with AppArmor.

packages=docker.io,docker-cli,runc,runsc,apparmor,uidmap,dbus-user-session,libpam-systemd
packages+=,iproute2,openssl

provide() { # on the host
    lend_python
    lend_image
}

prepare() { # in the machine, as is `check`
    mount -o ro /dev/vdb /mnt
    adopt_image /mnt
    # As docs/reference/security.md tells users to.
    kernelpool apparmor >/etc/apparmor.d/kernelpool
    apparmor_parser --replace /etc/apparmor.d/kernelpool
}

check() {
    kernelpool doctor
    kernelpool verify --preload none
    python -m pytest -vs "$lane"/check_*.py "${contract[@]}"
}
