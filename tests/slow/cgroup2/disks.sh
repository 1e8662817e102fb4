# Builds what the machine boots from. Sourced by `run`, which sets cache, scratch and python.

# `cached VARIABLE KEY` points the variable at a folder that build_VARIABLE fills, once per key.
cached() {
    local folder
    folder=$cache/$1-$(sha256sum <<<"$2 $(declare -f "build_$1")" | cut -c 1-12)
    if [[ ! -d $folder ]]; then
        echo "cgroup2: building the $1"
        mkdir "$scratch/$1"
        "build_$1" "$scratch/$1"
        mv "$scratch/$1" "$folder"
    fi
    printf -v "$1" %s "$folder"
}

bootstrap() {
    if ! command -v mmdebstrap >/dev/null; then
        apt-get update -qq
        apt-get install -y --no-install-recommends mmdebstrap debian-archive-keyring e2fsprogs
    fi
    mmdebstrap --mode=root --quiet --dpkgopt=force-unsafe-io "$@"
}

# qemu is unpacked, not installed: it is then a recent one, and displaces none of the host's tools.
build_emulator() {
    bootstrap --variant=extract --include=qemu-system-x86 trixie "$1"
}

provide_qemu() {
    cached emulator ""
    local libraries=$emulator/usr/lib/x86_64-linux-gnu
    qemu=(
        env "QEMU_MODULE_DIR=$libraries/qemu"
        "$libraries/ld-linux-x86-64.so.2" --library-path "$libraries"
        "$emulator/usr/bin/qemu-system-x86_64"
        -L "$emulator/usr/share/qemu" -L "$emulator/usr/share/seabios"
    )
}

build_system() {
    local root=$scratch/root
    mkdir -p "$root"/etc/{initramfs-tools/conf.d,systemd/system}
    echo MODULES=list >"$root/etc/initramfs-tools/conf.d/small"
    mkdir -p "$root/usr/share/initramfs-tools/modules.d"
    printf '%s\n' virtio_pci virtio_blk ext4 9pnet_virtio 9p \
        >"$root/usr/share/initramfs-tools/modules.d/qemu"
    cat >"$root/etc/systemd/system/job.service" <<'UNIT'
[Unit]
Wants=docker.service
After=docker.service systemd-user-sessions.service
SuccessAction=poweroff-immediate
FailureAction=poweroff-immediate

[Service]
ExecStartPre=mount --mkdir -t 9p -o trans=virtio job /job
ExecStart=bash /job/inside
StandardInput=tty-force
TTYPath=/dev/ttyS0
OOMPolicy=continue
TasksMax=infinity
UNIT
    bootstrap --variant=apt --skip=check/empty --include="$packages" "$suite" "$root"
    ln -s ../job.service "$root/etc/systemd/system/multi-user.target.wants/"
    local unit
    for unit in {serial-getty@ttyS0,getty@tty1,getty-static}.service \
        {apt-daily,apt-daily-upgrade,dpkg-db-backup,fstrim,e2scrub_all}.timer; do
        ln -s /dev/null "$root/etc/systemd/system/$unit"
    done
    echo kernelpool-vm >"$root/etc/hostname"
    cp "$root"/boot/vmlinuz-* "$1/vmlinuz"
    cp "$root"/boot/initrd.img-* "$1/initrd"
    mkfs.ext4 -q -d "$root" "$1/disk" 8G >/dev/null
    rm -rf --one-file-system "$root"
}

provide_system() {
    suite=trixie
    packages=linux-image-amd64,zstd,systemd-sysv,udev,dbus-user-session,libpam-systemd,apparmor
    packages+=,docker.io,runc,runsc,uidmap,procps,iproute2,openssl,python3
    # The machine cannot borrow /usr, so for a Python from there it must be the host's own release.
    if [[ $("$python" -c 'import sys; print(sys.base_prefix)') = /usr ]]; then
        suite=$(source /etc/os-release && [[ $ID = debian ]] && echo "$VERSION_CODENAME") ||
            fail "except on Debian, use a Python that is outside /usr, such as pyenv's or uv's."
    fi
    [[ $suite = bookworm ]] || packages+=,docker-cli
    packages+=${KERNELPOOL_VM_ADD:+,$KERNELPOOL_VM_ADD}
    cached system "$suite $packages"
}

# Loading the image under emulation would take many minutes. So its files go on a disk of their
# own, which the machine mounts over the one layer of an empty image with the same settings.
build_image() {
    PYTHONPATH=$checkout/tests "$python" "$here/image.py" export "$scratch/files" "$1/stub.tar"
    mkfs.ext4 -q -O ^has_journal -d "$scratch/files" "$1/disk" 4G >/dev/null
    rm -rf "$scratch/files"
}

provide_image() {
    local id
    id=$("$python" "$here/image.py" id)
    cached image "$id"
}
