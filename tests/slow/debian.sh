# Makes Debian root file systems, and caches what is built from them. Sourced by a lane's `run`.
#
#   PYTHON               the interpreter that has kernelpool and pytest (.venv/bin/python)
#   KERNELPOOL_VM_CACHE  the cache, which you may delete (~/.cache/kernelpool-vm)

checkout=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
python=${PYTHON:-$checkout/.venv/bin/python}
cache=${KERNELPOOL_VM_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/kernelpool-vm}

fail() { echo "$0: $*" >&2; exit 2; }
[[ $EUID = 0 ]] || fail "this needs root, to make a root file system. Use sudo."
[[ $(uname -m) = x86_64 ]] || fail "this needs an x86_64 host."
command -v "$python" >/dev/null || fail "there is no $python. Install the project, or set PYTHON."

mkdir -p "$cache"
scratch=$(mktemp -d "$cache/run.XXXXXX")
trap 'kill $(jobs -p) 2>/dev/null || true; rm -rf --one-file-system "$scratch"' EXIT

if ! command -v mmdebstrap >/dev/null; then
    apt-get update -qq
    apt-get install -y --no-install-recommends mmdebstrap debian-archive-keyring e2fsprogs
fi
# It reads none of the host's apt settings, which a proxy or a mirror of snapshots may need.
apt-config dump --no-empty Acquire::{http,https,Check-Valid-Until} >"$scratch/apt.conf"
bootstrap=(mmdebstrap --mode=root --quiet --dpkgopt=force-unsafe-io --aptopt="$scratch/apt.conf")

# `cached VARIABLE KEY` points the variable at a folder that build_VARIABLE fills, once per key.
cached() {
    local folder
    folder=$cache/$1-$(sha256sum <<<"$2 $(declare -f "build_$1")" | cut -c 1-12)
    if [[ ! -d $folder ]]; then
        echo "Building the $1"
        mkdir "$scratch/$1"
        "build_$1" "$scratch/$1"
        # Another run may have built it meanwhile.
        mv --no-target-directory "$scratch/$1" "$folder" || [[ -d $folder ]]
    fi
    printf -v "$1" %s "$folder"
}
