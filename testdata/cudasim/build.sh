#!/bin/sh
# Usage: build.sh VERSION FOLDER, as in: build.sh 12.8 /tmp/sim
#
# The one library is the runtime by its file name, the driver by its soname, and
# NVTX by a link, so that package cuda finds each the way it finds the real ones.
set -eu
here=$(dirname "$0")
mkdir -p "$2"
${CC:-gcc} -shared -fPIC -O1 -Wall -Wextra -fvisibility=hidden -pthread -Wl,-soname,libcuda.so.1 -Wl,-Bsymbolic \
	-DSIM_VERSION=$((${1%.*} * 1000 + ${1#*.} * 10)) -I"$here/../../cuda" -o "$2/libcudart.so" "$here"/*.c
ln -sf libcudart.so "$2/libnvtx3interop.so.1"
