# Docker 26 on aarch64, with Debian's Python.
#
# A build would take an hour there. So the image has two ready layers: the machine's own disk, and
# a disk of packages, which the tests also run on. It needs a python3.13 here, for their bytecode.

processor=aarch64 architecture=arm64
packages=docker.io,runc,python-is-python3
site=usr/local/lib/python3.13/dist-packages

provide() {
    local files=$scratch/packages pins=$checkout/kernel_image
    "$python" -m pip install --quiet --no-warn-conflicts --root-user-action=ignore --no-compile \
        --only-binary=:all: --python-version=3.13 --platform=manylinux{_2_28,2014}_aarch64 \
        --target "$files/$site" --constraint "$pins/requirements.txt" -r "$pins/minimal.txt" \
        "$checkout" pandas pyarrow httpx pytest pytest-asyncio pytest-timeout
    PYENV_VERSION=3.13 python3.13 -m compileall -qq -x '/(tests|debugpy|jedi)/' \
        --invalidation-mode unchecked-hash "$files" || fail "python3.13 could not compile them."
    mkfs.ext4 -q -O ^has_journal -d "$files" "$files.disk" 2G >/dev/null
    drives+=(-drive "file=${files//,/,,}.disk,format=raw,if=virtio,readonly=on")
    drives+=(-drive "file=${system//,/,,}/disk,format=raw,if=virtio,readonly=on")
    PYTHONPATH=$checkout/tests "$python" "$here/image.py" write-stub "$job/stub.tar" arm64 2
    shares=("$checkout") bin=/usr/bin
}

prepare() {
    mount --mkdir -o ro /dev/vdb /mnt/packages
    mount --mkdir -o ro /dev/vdc /mnt/system
    mount --mkdir --bind "/mnt/packages/$site" "/$site"
    adopt_image /mnt/packages /mnt/system
}

check() {
    python -m pytest -v "$lane"/check_*.py
}
