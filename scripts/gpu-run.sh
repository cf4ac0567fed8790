#!/usr/bin/env bash
# The run.sh of the GPU bundle: tests and benchmarks Offstage on this host's GPU.
set -uo pipefail

usage() {
	cat >&2 <<'END'
usage: run.sh [OPTIONS] [test] [bench] [-- ARGUMENTS OF offstage bench]

With neither test nor bench, it does both.

  --out DIR      where logs, figures and plots go (default ./results)
  --dir DIR      where to measure saves and restores (default $TMPDIR, or /tmp)
  --peer PYTHON  also measure PyTorch (default python3, if that has torch and safetensors)
  --no-peer      do not
  --no-gpu       go on without a GPU: test on the simulation, and benchmark the CPU
END
	exit 2
}

out=results dir=${TMPDIR:-/tmp} peer=auto need_gpu=1 steps=()
while [ $# -gt 0 ]; do
	case $1 in
	--out | --dir | --peer)
		[ -n "${2:-}" ] || usage
		printf -v "${1#--}" %s "$2"
		shift
		;;
	--no-peer) peer= ;;
	--no-gpu) need_gpu= ;;
	test | bench) steps+=("$1") ;;
	--) shift && break ;;
	*) usage ;;
	esac
	shift
done
[ ${#steps[@]} -gt 0 ] || steps=(test bench)
bench_arguments=("$@")

here=$(cd "$(dirname "$0")" && pwd)
mkdir -p "$out" && out=$(cd "$out" && pwd) || exit 2
: >"$out/summary.txt"
failed=0

say() { echo "$*" | tee -a "$out/summary.txt"; }

# attempt NAME COMMAND... keeps the output in NAME.log, and goes on after a failure.
attempt() {
	local log=$out/$1.log name=$1 began=$SECONDS
	shift
	if "$@" >"$log" 2>&1; then
		say "ok    $name ($((SECONDS - began)) s)"
	else
		say "FAIL  $name ($((SECONDS - began)) s): see $log"
		grep -vE '^ *(=== |--- (PASS|SKIP))' "$log" | head -n 40
		failed=1
	fi
}

# The bundled runtimes come after any that the host has.
export CUDA_PATH=$here/cuda
"$here/offstage" devices 2>&1 | tee "$out/devices.txt"
if command -v nvidia-smi >/dev/null; then nvidia-smi -q >"$out/nvidia-smi.txt" 2>&1; fi
device=$(awk '$1 == "current" { print $2 }' "$out/devices.txt")
vendor=${device%:*}
if [ -z "$device" ] || grep -qi simulated "$out/devices.txt"; then
	echo "run.sh: no real device was chosen: see above, and unset OFFSTAGE_CUDART if it names a simulation" >&2
	exit 1
elif [ "$vendor" != cpu ]; then
	export OFFSTAGE_REQUIRE_GPU=$vendor
	say "testing on real hardware: $device"
elif [ -n "$need_gpu" ]; then
	echo "run.sh: no GPU is usable, for the reasons above. To try the bundle without one, add --no-gpu" >&2
	exit 1
else
	say "NO GPU: the tests use a simulated runtime, and the benchmark measures the CPU"
fi

# suite PACKAGE [VARIABLE=VALUE...]
suite() (
	cd "$here/tests/$1" && shift &&
		env -u OFFSTAGE_DEVICE OFFSTAGE_CUDASIM_DIR="$here/tests/simulated" "$@" ./suite.test -test.v -test.short -test.timeout=5m
)

run_test() {
	local package runtime
	for package in $(cd "$here/tests" && find . -name suite.test -printf '%h\n' | cut -c3- | sort); do
		attempt "test-${package//\//-}" suite "$package"
	done
	[ "$vendor" = cuda ] || return 0
	# Runtimes 12 and 13 differ in the batch copy, so try each that the driver accepts.
	for runtime in "$here"/cuda/lib/libcudart.so.*; do
		if OFFSTAGE_CUDART=$runtime "$here/offstage" devices --device cuda >/dev/null 2>&1; then
			attempt "test-cuda-on-${runtime##*.}" suite cuda OFFSTAGE_CUDART="$runtime"
		else
			say "skip  ${runtime##*/}: the driver does not accept it"
		fi
	done
}

# measure NAME ARGUMENTS...
measure() {
	local name=$1
	shift
	"$here/offstage" bench --device "$device" --json --plot "$out/$name.png" "$@" "${bench_arguments[@]}" >"$out/$name.json"
}

run_bench() {
	local workload with_peer=()
	if [ "$peer" = auto ]; then
		peer=python3
		local usable="import safetensors, torch; assert '$vendor' == 'cpu' or torch.$vendor.is_available()"
		python3 -c "$usable" 2>/dev/null || { peer= && say "skip  PyTorch: python3 has none for $vendor, or no safetensors"; }
	fi
	[ -z "$peer" ] || with_peer=(--peer "$peer")

	# The copies come first and alone, so that trouble with the rest cannot cost them.
	for workload in gpt2 small; do
		attempt "copy-$workload" measure "copy-$workload" --workload $workload
	done
	if [ "$vendor" = cuda ]; then
		OFFSTAGE_CUDA_BATCH=0 attempt copy-small-no-batch measure copy-small-no-batch --workload small --rows limit,snapshot,snapshot-unmerged
	fi
	for workload in gpt2 small; do
		attempt "save-$workload" measure "save-$workload" --workload $workload --dir "$dir" "${with_peer[@]}"
	done
	attempt overlap measure overlap --dir "$dir" --overlap --rows step,step-sync,step-save,step-start
}

for step in "${steps[@]}"; do "run_$step"; done
if [ $failed = 0 ]; then say "all passed; the results are in $out"; else say "SOMETHING FAILED; the logs are in $out"; fi
exit $failed
