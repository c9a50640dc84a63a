#!/usr/bin/env bash
# Follows the installation guide in bare Debian 12 roots, which have no compiler, Python or CUDA.
# It takes the last commit, and needs root and the network. FOLDER is kept, so a second run is short.
# On a host with a GPU, set CUDA_VISIBLE_DEVICES to nothing.
#
#   tests/deploy/bare.sh FOLDER [PYTEST_ARG...]     the arguments go to tests/run
set -euo pipefail
root=$(dirname "$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")")
# shellcheck source=launch/setup.sh
source "$root/launch/setup.sh"

(($#)) || die "usage: $0 FOLDER [PYTEST_ARG...]"
[[ $(id -u) == 0 ]] || die "this needs root, for debootstrap and chroot"
folder=$(realpath -m "$1")
shift
[[ ! -e $folder || -e $folder/debootstrap.log || -z $(ls -A "$folder") ]] ||
    die "$folder holds something else; name a new folder"

# The new root reaches the network as this host does.
copy_network_settings() {
    local path
    for path in /etc/hosts /etc/resolv.conf /etc/pip.conf /usr/local/share/ca-certificates; do
        [[ ! -e $path ]] || cp -rL --parents --remove-destination "$path" "$1"
    done
    apt-config dump | sed -En '/^Acquire::(https?::Proxy|Check-)/Ip' >"$1/etc/apt/apt.conf.d/99host"
}

make_empty_root() {
    local mirror
    # shellcheck disable=SC2016 # a field of apt's
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
    mkdir -p "$folder"
    rm -rf "$folder/new"
    quietly "$folder/debootstrap.log" \
        debootstrap --variant=minbase bookworm "$folder/new" ${mirror:+"$mirror"}
    copy_network_settings "$folder/new"
    mv "$folder/new" "$folder/empty"
}

# inside ROOT FUNCTION [ARG...]: runs a function of inside.sh. Its mounts and processes end with it.
inside() {
    local name variables=(PATH=/usr/sbin:/usr/bin HOME=/root LANG=C.UTF-8)
    for name in $(compgen -e); do
        case $name in
        *_proxy | *_PROXY | PIP_*INDEX_URL | PIP_*TIMEOUT | HF_ENDPOINT | HF_*_TIMEOUT | \
            HF_HUB_DISABLE_* | CUDA_VISIBLE_DEVICES)
            variables+=("$name=${!name}")
            ;;
        esac
    done
    cp "$root/tests/deploy/inside.sh" "$folder/$1"
    # shellcheck disable=SC2016 # for that shell, which stays to reap orphans
    env -i "${variables[@]}" unshare --mount --pid --kill-child bash -ec '
        mount --bind "$0" "$0"
        mount -t proc proc "$0/proc"
        mount -t sysfs -o ro sysfs "$0/sys"
        mount -t tmpfs tmpfs "$0/dev/shm"
        mount -t devpts -o newinstance devpts "$0/dev/pts"
        chroot "$0" bash /inside.sh "$@"
        exit' "$folder/$1" "${@:2}" </dev/null
}

# stage NAME COMMAND...
stage() {
    local start=$SECONDS
    printf '\n==== %s\n' "$1"
    "${@:2}"
    printf '==== %s: %d s\n' "$1" $((SECONDS - start))
}

clone() {
    local checkout=$folder/source/src/lockstep
    [[ -e $folder/source ]] || cp -a "$folder/empty" "$folder/source"
    [[ -e $checkout ]] || git clone --quiet "file://$root" "$checkout"
    git -C "$checkout" fetch --quiet "file://$root" HEAD
    git -C "$checkout" checkout --quiet --force --detach FETCH_HEAD
}

# A root of its own, so that nothing that the build needed can stand in for a dependency.
from_package() {
    rm -rf "$folder/package"
    cp -a "$folder/empty" "$folder/package"
    cp "$folder"/source/src/lockstep/build/lockstep_*.deb "$folder/package/tmp/lockstep.deb"
    inside package use_package
}

locked install_missing "debootstrap debootstrap debian-archive-keyring" "git git"
[[ -e $folder/empty ]] || stage "a bare root" make_empty_root
clone
stage "the README's first command" inside source readme
stage "tests/run" inside source run_tests "$@"
stage "cmake --install" inside source use_installation
stage "the Python package" inside source use_python
stage "making the Debian package" inside source make_package
stage "the Debian package" from_package
say "every way of installing works"
