# Builds what the machine boots from. Sourced by `run`, after ../debian.sh and the lane's lane.sh.

# qemu is unpacked, not installed: it is then a recent one, and displaces none of the host's tools.
build_emulator() {
    "${bootstrap[@]}" --variant=extract --include=qemu-system-x86,qemu-system-arm,qemu-user \
        trixie "$1"
}

provide_qemu() {
    cached emulator ""
    local libraries=$emulator/usr/lib/x86_64-linux-gnu
    qemu=(
        env "QEMU_MODULE_DIR=$libraries/qemu"
        "$libraries/ld-linux-x86-64.so.2" --library-path "$libraries"
        "$emulator/usr/bin/qemu-system-$processor"
        -L "$emulator/usr/share/qemu" -L "$emulator/usr/share/seabios"
    )
}

# Runs a command where the machine's programs run too. From Linux 6.7, a user namespace can have
# interpreters of its own, which leaves the host's alone.
as_machine() {
    [[ $processor != x86_64 ]] || { "$@"; return; }
    coproc holder { exec unshare --user --mount sh -c 'echo && exec cat'; }
    read -r -u "${holder[0]}"
    tee "/proc/$holder_PID"/{uid,gid}_map <<<"0 0 65536" >/dev/null
    local enter=(nsenter --target "$holder_PID" --user --mount) table=/proc/sys/fs/binfmt_misc
    "${enter[@]}" mount -t binfmt_misc none $table || fail "this needs Linux 6.7 or later."
    sed "s|:/usr/libexec/[^:]*|:$emulator/usr/bin/qemu-$processor|" \
        "$emulator/usr/share/qemu/binfmt.d/qemu-$processor.conf" |
        "${enter[@]}" tee $table/register >/dev/null
    "${enter[@]}" "$@"
    kill "$holder_PID"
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
TTYPath=/dev/console
OOMPolicy=continue
TasksMax=infinity
UNIT
    # Most of the time would go on indexing drivers for hardware that the machine lacks.
    as_machine "${bootstrap[@]}" --variant=apt --skip=check/empty,check/qemu \
        --dpkgopt='path-exclude=*/kernel/'{drivers,sound}'/*' \
        --dpkgopt='path-include=*/kernel/drivers/'{block,char,virtio}'/*' \
        --architectures="$architecture" --include="$packages" "$suite" "$root"
    ln -s ../job.service "$root/etc/systemd/system/multi-user.target.wants/"
    local unit
    for unit in {serial-getty@,getty@,getty-static}.service \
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
    packages+=,linux-image-$architecture,zstd,systemd-sysv,udev,procps,python3
    packages+=${KERNELPOOL_VM_ADD:+,$KERNELPOOL_VM_ADD}
    cached system "$suite $packages"
}

# Shares the host's Python environment with the machine.
lend_python() {
    local prefixes
    mapfile -t prefixes < <("$python" -c 'import sys; print(sys.prefix, sys.base_prefix, sep="\n")')
    # The machine cannot borrow /usr, so a Python from there must be that of its own release.
    if [[ ${prefixes[1]} = /usr && $(source /etc/os-release && echo "$VERSION_CODENAME") != "$suite" ]]
    then
        fail "except on Debian $suite, use a Python that is outside /usr, such as pyenv's or uv's."
    fi
    mapfile -t shares < <(printf '%s\n' "$checkout" "${prefixes[@]}" | grep -vx /usr | sort -u)
    bin=${prefixes[0]}/bin
}

# Loading the image under emulation would take many minutes. So its files go on a disk of their
# own, to which the machine links the one layer of an empty image with the same settings.
build_image() {
    PYTHONPATH=$checkout/tests "$python" "$here/image.py" export "$scratch/files" "$1/stub.tar"
    mkfs.ext4 -q -O ^has_journal -d "$scratch/files" "$1/disk" 4G >/dev/null
    rm -rf "$scratch/files"
}

lend_image() {
    local id
    id=$("$python" "$here/image.py" id)
    cached image "$id"
    cp "$image/stub.tar" "$job/stub.tar"
    drives+=(-drive "file=${image//,/,,}/disk,format=raw,if=virtio,readonly=on")
}
