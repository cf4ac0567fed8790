#!/usr/bin/env bash
# Packs the command for this platform into dist/offstage-VERSION-linux-ARCH.tar.gz,
# and prints that path. It loads GPU runtimes only when it runs, so it starts on any
# host whose C library is as new as this one's.
#
# VERSION names the release (default: from git), DIST the folder, and DISTFLAGS
# replaces the flag -trimpath.
set -euo pipefail
cd "$(dirname "$0")/.."
go=${GO:-go}
dist=${DIST:-dist}
version=${VERSION:-$(git describe --tags --match 'v*' --always --dirty 2>/dev/null || echo devel)}
if [[ ! $version =~ ^[A-Za-z0-9._+-]+$ ]]; then
	echo "dist: the version \"$version\" cannot be part of a file's name: set VERSION to one such as v1.0.0" >&2
	exit 2
fi
name=offstage-$version-linux-$($go env GOARCH)

tags=cuda
if [ "$($go env CGO_ENABLED)" != 1 ]; then
	echo "dist: leaving out all GPUs, which need cgo and gcc" >&2
	tags=
elif echo '#include <level_zero/ze_api.h>' | ${CC:-gcc} ${CGO_CFLAGS:-} -fsyntax-only -xc - 2>/dev/null; then
	tags=cuda,xpu
else
	echo "dist: leaving out Intel GPUs, which need the Level Zero headers (libze-dev)" >&2
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# shellcheck disable=SC2086 # the flags are meant to split
$go build ${DISTFLAGS--trimpath} -tags "$tags" -ldflags "-s -w -X main.release=$version" -o "$work/$name/offstage" ./cmd/offstage
for file in README.md LICENSE docs; do
	if [ -e "$file" ]; then cp -r "$file" "$work/$name/"; fi
done

tar -C "$work" --sort=name --owner=0 --group=0 --numeric-owner -czf "$work/packed" "$name"
mkdir -p "$dist"
mv "$work/packed" "$dist/$name.tar.gz"
(cd "$dist" && sha256sum "$name.tar.gz" >"$name.tar.gz.sha256")
echo "$dist/$name.tar.gz"
