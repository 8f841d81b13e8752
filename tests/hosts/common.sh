# shellcheck shell=bash
# What the host tests share: Debian roots, and emulated guests that boot them. A guest has no network.
set -euo pipefail

source=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
work=$source/target/hosts
dist=$source/target/dist
mkdir -p "$work"

fail() {
    echo "$0: $1" >&2
    exit 1
}

[ "$(id -u)" = 0 ] || fail "only root can make a Debian root"

debian_arch() {
    case $1 in
    x86_64) echo amd64 ;;
    aarch64) echo arm64 ;;
    esac
}

# make_root NAME SUITE OPTIONS...: makes the folder $work/NAME with mmdebstrap, unless these arguments have made it.
make_root() {
    local root=$work/$1 suite=$2
    shift 2
    [ "$(cat "$root.made" 2>/dev/null)" != "$suite $*" ] || return 0
    rm -rf --one-file-system "$root" "$root".*
    echo "Making $root"
    unshare --mount mmdebstrap --quiet --mode=root "$@" "$suite" "$root" http://deb.debian.org/debian
    echo "$suite $*" >"$root.made"
}

# make_disks ROOT: makes ROOT.disk of the folder, and ROOT.initrd with the modules that can read it.
make_disks() {
    local root=$1 initrd=$1.files release module
    [ ! "$root.disk" -nt "$root.made" ] || [ ! "$root.initrd" -nt "$source/tests/hosts/guest/initrd" ] || return 0
    release=$(ls "$root/lib/modules")
    depmod --basedir "$root" "$release"
    mkdir -p "$initrd"/{bin,dev,modules,root}
    cp "$root/bin/busybox" "$initrd/bin"
    cp "$source/tests/hosts/guest/initrd" "$initrd/init"
    modprobe --dirname "$root" --set-version "$release" --show-depends --all virtio_pci virtio_blk crc32c ext4 |
        awk '$1 == "insmod" && !seen[$2]++ { print $2 }' | cat -n | while read -r number module; do
        xz --decompress --force --stdout "$module" >"$initrd/modules/$((100 + number)).ko"
    done
    (cd "$initrd" && find . | cpio --quiet --create --format=newc) >"$root.initrd"
    rm -rf "$initrd" "$root.disk"
    mke2fs -q -t ext4 -d "$root" "$root.disk" 12G >/dev/null
}

# boot ARCH ROOT PAYLOAD KERNEL_ARGUMENTS: boots the root with the folder PAYLOAD at /mnt. It fails unless the guest
# prints the line PASSED. The root's disk is not changed.
boot() {
    local arch=$1 root=$2 payload=$3 console machine
    make_disks "$root"
    cp "$source"/tests/hosts/guest/* "$payload"
    chmod -R a+rX "$payload"
    rm -f "$payload.disk"
    mke2fs -q -t ext4 -d "$payload" "$payload.disk" 4G >/dev/null
    case $arch in
    x86_64) console=ttyS0 machine=(-machine q35 -cpu Nehalem) ;;
    aarch64) console=ttyAMA0 machine=(-machine virt -cpu cortex-a72) ;;
    esac
    # With one processor and no random addresses, QEMU can reuse what it has translated, and needs a third of the time.
    timeout --foreground 60m "qemu-system-$arch" "${machine[@]}" -accel tcg -smp 1 -m 4G \
        -nodefaults -nic none -display none -serial stdio -no-reboot \
        -drive "file=$root.disk,format=raw,if=virtio,snapshot=on" -drive "file=$payload.disk,format=raw,if=virtio,cache=unsafe" \
        -kernel "$root"/boot/vmlinuz-* -initrd "$root.initrd" \
        -append "console=$console loglevel=3 panic=-1 mitigations=off init_on_alloc=0 nokaslr norandmaps $4" </dev/null | tee "$payload.log"
    rm -r "$payload" "$payload.disk"
    grep -aq '^PASSED' "$payload.log" || fail "the guest failed; its output is in $payload.log"
}

# new_payload NAME: prints the path of an empty folder.
new_payload() {
    rm -rf "$work/$1.payload"
    mkdir "$work/$1.payload"
    echo "$work/$1.payload"
}

# package PATTERN: prints the path of what `make dist` made.
package() {
    local found
    found=$(find "$dist" -name "$1")
    [ -f "$found" ] || fail "$dist must hold one $1; run \`make dist\`"
    echo "$found"
}
