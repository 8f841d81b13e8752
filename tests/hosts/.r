#!/bin/bash
# Installs the .deb in an emulated Debian 13 with systemd, AppArmor, Docker and Podman, and tries the set-ups of deploy/:
# machine [PART...], where a part is apparmor, systemd, docker, podman or devcontainer.
# shellcheck source=tests/hosts/common.sh
. "$(dirname "$0")/common.sh"

arch=$(uname -m)
debian=$(debian_arch "$arch")
make_root machine trixie --variant=minbase \
    --include="linux-image-cloud-$debian,busybox-static,kmod,udev,systemd-sysv,dbus-user-session,libpam-systemd,apparmor" \
    --include=docker.io,docker-cli,podman,crun,uidmap,nodejs,nats-server,ca-certificates,curl,git,jq,python3
# It stands in for debian:bookworm-slim. With no network, it must already hold what the Containerfile installs.
# shellcheck disable=SC2016 # mmdebstrap gives the hook its argument
make_root base-image bookworm --variant=minbase --include=ca-certificates,curl,git,python3 \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/man/*' \
    --dpkgopt='path-exclude=/usr/share/locale/*' --customize-hook=': >"$1/etc/apt/sources.list"'
[ -d "$work/devcontainer" ] ||
    npm install --prefix "$work/devcontainer" --ignore-scripts --no-audit --no-fund --loglevel=error @devcontainers/cli@0.80.1

