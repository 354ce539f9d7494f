"""The emulator passes a sound kernel, and fails each bug planted in it."""

import numpy as np
import pytest

from framework.base.dtypes import FLOAT16
from framework.kernels.cuda.attention.shared import variants
from framework.kernels.cuda.host.runtime import Kernel, Unit
from tests.emulator import EMULATOR, EmulatorError, no_host_sync
from tests.kernels.cuda.harness import check, launch_block, make

BUGS = {
    "kNoTailCheck": "out of bounds: 16-byte write",
    "kReadsPastEnd": "out of bounds: 4-byte read",
    "kMisalignedStore": "misaligned 16-byte access",
    "kPastSharedEnd": "out of bounds: shared",
    "kNoWait": "missing wait",
    "kNoBarrierBeforeRead": "missing (barrier|wait)",
    "kNoBarrierBeforeReuse": "missing barrier",
    "kNoWarpBarrier": "missing barrier",
    "kDivergentShuffle": "divergence",
    "kSkipsTail": "2 unwritten elements",
    "kDividesByZero": "division by zero",
}

# Reverses 256 floats through shared memory, in runs of four, and keeps the first `count`.
SOURCE = f"""
enum Bug {{ kNone, {", ".join(BUGS)} }};
struct Params {{ const float* in; float* out; i64 count, bug; }};

extern "C" __global__ void reverse(const Params p) {{
  using Four = Vector<float, 4>;
  Four* tile = reinterpret_cast<Four*>(shared_memory());
  const int t = threadIdx.x;
  copy_async(tile + t + (p.bug == kPastSharedEnd), p.in + 4 * t, true);
  if (p.bug != kNoWait) wait_for_copies();
  if (p.bug != kNoBarrierBeforeRead) __syncthreads();
  Four run = tile[63 - t];
  if (p.bug != kNoBarrierBeforeReuse) __syncthreads();
  tile[t ^ 1] = run;
  if (p.bug != kNoWarpBarrier) __syncwarp();
  run = tile[t];
  for (int n = 0; n < 4; ++n) {{
    if (p.bug != kDivergentShuffle || t % 2) run.at[n] = __shfl_xor_sync(kAllLanes, run.at[n], 1);
  }}
  if (p.bug == kReadsPastEnd) run.at[0] = p.in[4 * t + 4];
  if (p.bug == kDividesByZero) run.at[0] = 1 / t;
  float* out = p.out + 4 * t + (p.bug == kMisalignedStore);
  if (4 * t + 4 <= p.count || (p.bug == kNoTailCheck && 4 * t < p.count)) {{
    *reinterpret_cast<Four*>(out) = run;
  }} else if (p.bug != kSkipsTail) {{
    for (int n = 0; 4 * t + n < p.count; ++n) out[n] = run.at[n];
  }}
}}
"""
KERNEL = Kernel(Unit("reverse.cu", generated=(("reverse.cu", SOURCE),)), "reverse", 64, 1024)
VALUES = np.arange(256, dtype=np.float32)


def reverse(target, xp, bug=0):
    source, out = target.to_device(VALUES), xp.empty(250, np.float32)
    launch_block(KERNEL, out, source.data.ptr, out.data.ptr, out.size, bug)
    return target.to_host(out)


def test_sound_kernel(cuda, xp):
    assert np.array_equal(reverse(cuda, xp), VALUES.reshape(64, 4)[::-1].ravel()[:250])


@pytest.mark.parametrize("bug", BUGS)
def test_planted_bug_is_caught(emulated, bug):
    with pytest.raises(EmulatorError, match=BUGS[bug]):
        reverse(EMULATOR, emulated, list(BUGS).index(bug) + 1)
    assert reverse(EMULATOR, emulated)[0] == 252, "a fault must not affect the next launch"


@pytest.mark.parametrize(
    ("file", "sound", "broken", "fault"),
    [
        ("tiles.cuh", "if (exists) *reinterpret_cast<uint4*>", "*(uint4*)", "16-byte write"),
        ("tiles.cuh", "wait_for_copies();", "", "missing wait"),
        ("key_value_grad.cu", "__syncthreads();", "", "missing barrier"),
    ],
    ids=["no tail check", "no wait", "no barrier"],
)
def test_bug_planted_in_an_attention_kernel(emulated, monkeypatch, file, sound, broken, fault):
    make_unit = variants.Variant.unit

    def sabotaged(variant, tiles):
        unit = make_unit(variant, tiles)
        if (text := unit.sources()[1].get(file)) is None:
            return unit
        assert text.count(sound) == 1
        return unit._replace(generated=(*unit.generated, (file, text.replace(sound, broken))))

    monkeypatch.setattr(variants.Variant, "unit", sabotaged)
    with pytest.raises(EmulatorError, match=fault):
        check(EMULATOR, emulated, "flash", make(FLOAT16, 1, 127, 70))


def test_freed_memory_is_out_of_bounds(emulated):
    out = emulated.empty(250, np.float32)
    words = (out.data.ptr, emulated.array(VALUES).data.ptr, out.size, 0)
    with pytest.raises(EmulatorError, match="out of bounds"):
        launch_block(KERNEL, out, *words)


def test_argument_of_the_wrong_size(emulated):
    with pytest.raises(EmulatorError, match=r"\[32\] bytes, not \[24\]"):
        launch_block(KERNEL, emulated.zeros(1), 0, 0, 0)


@pytest.mark.parametrize(
    "read", [lambda x: x.get(), lambda x: int(x[0]), lambda x: bool(x.any()), lambda x: x[x > 0]]
)
def test_host_syncs_are_flagged(emulated, read):
    array = emulated.arange(3)
    read(array)
    with no_host_sync(), pytest.raises(EmulatorError, match="host sync"):
        read(array)


def test_host_and_device_arrays_do_not_mix(emulated):
    array = emulated.arange(3)
    assert not isinstance(array, np.ndarray)
    for mix in (np.asarray, lambda x: x + np.ones(3), lambda x: np.ones(3) + x):
        with pytest.raises(TypeError):
            mix(array)
