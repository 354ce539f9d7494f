#!/usr/bin/env bash
# Runs the GPU tests, compute-sanitizer and the GPU benchmarks, in under ten minutes.
#
# Needs no install: only a Python with CuPy, ml_dtypes, Numba, PyTorch, pytest, pytest-xdist and
# Hypothesis. Each step's log goes to $OUT (default: build/gpu_check). A step that fails or runs
# out of time does not stop the later ones.
#
# The tests in tests/kernels/cuda run each family of kernels. The other tests and the benchmarks
# use the Hopper kernels wherever a call allows, unless FRAMEWORK_HOPPER=0.
# FRAMEWORK_UNPROVEN_KERNELS=1 lets all of them take the kernels that are off by default.
# The benchmarks run last, on an idle GPU. Arguments go to them.
set -u
cd "$(dirname "$0")/.." || exit
python=${PYTHON:-python3}
out=${OUT:-build/gpu_check}
mkdir -p "$out"
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}

# The tests skip themselves without a GPU, which must not look like a pass.
if ! "$python" -c 'import cupy; print(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode())'; then
    echo "gpu_check: CuPy finds no GPU" >&2
    exit 2
fi

# step NAME SECONDS COMMAND...
step() {
    local name=$1 seconds=$2
    shift 2
    timeout --kill-after=5 "$seconds" "$@" >"$out/$name.log" 2>&1
    echo $? >"$out/$name.status"
}

# The least proven kernels have steps of their own, in this order, so that time runs out elsewhere.
newest_tests=(
    tests/kernels/cuda/test_serving.py
    tests/kernels/cuda/test_paged_write.py
    tests/kernels/test_key_weights.py
    tests/kernels/test_rotation.py
    tests/kernels/test_cache_writes.py
    tests/kernels/test_serving.py
    tests/kernels/test_rotary_embedding.py
    tests/kernels/test_masked_attention.py
    tests/kernels/test_block_attention.py
    tests/kernels/test_transformer.py
    tests/kernels/cuda/test_decode.py
)
# The Hopper tests run apart, since a mistake in a barrier hangs its process.
hopper_tests=(tests/kernels/cuda/test_hopper_emulator.py tests/kernels/cuda/test_hopper.py)
others=("${newest_tests[@]/#/--ignore=}" "${hopper_tests[@]/#/--ignore=}")
pytest=(-q -p no:cacheprovider -m gpu)
seconds=${TEST_SECONDS:-280}
step hopper "$seconds" "$python" -m pytest "${pytest[@]}" "${hopper_tests[@]}" &
parallel=("$python" -m pytest "${pytest[@]}" --dist worksteal --numprocesses)
step newest "$seconds" "${parallel[@]}" 3 "${newest_tests[@]}" &
step ops "$seconds" "${parallel[@]}" 3 tests/test_ops.py &
step tests "$seconds" "${parallel[@]}" 5 tests "${others[@]}" --ignore=tests/test_ops.py &

# CuPy's memory pool would hide overruns and stale reads inside its own large blocks.
unpooled='import sys, cupy, pytest; cupy.cuda.set_allocator(None); sys.exit(pytest.main(sys.argv[1:]))'
too_slow="graph or captured or past_32_bits or test_device or equal_scores or many_equal or repeats_two"
for tool in memcheck racecheck initcheck; do
    sanitized=(compute-sanitizer --tool "$tool" --error-exitcode 1 "$python" -c "$unpooled"
        "${pytest[@]}" -k "not ($too_slow)")
    step "$tool" "$seconds" "${sanitized[@]}" tests/kernels/cuda "${others[@]}" &
    step "newest_$tool" "$seconds" "${sanitized[@]}" "${newest_tests[@]}" &
    step "hopper_$tool" "$seconds" "${sanitized[@]}" "${hopper_tests[@]}" &
done
wait

step benchmarks 280 "$python" -m benchmarks --device cuda --rounds 3 "$@"

failed=0
for name in newest ops tests {newest_,,hopper_}{memcheck,racecheck,initcheck} hopper benchmarks; do
    status=$(cat "$out/$name.status")
    case $status in
        0) verdict=passed ;;
        124 | 137) verdict="ran out of time" failed=1 ;;
        *) verdict="failed ($status)" failed=1 ;;
    esac
    echo "== $name: $verdict"
    tail -n "$([ "$name" = benchmarks ] && echo 60 || echo 8)" "$out/$name.log"
done
exit $failed
