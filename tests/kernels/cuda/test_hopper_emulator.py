"""Hopper's instructions on their own. The emulator fails each bug planted among them."""

from typing import Annotated

import numpy as np
import pytest

from framework.base.devices import device_of
from framework.base.dtypes import FLOAT16
from framework.kernels.cuda.attention.hopper.tensor_maps import TensorMap, tensor_map
from framework.kernels.cuda.host.launch import launch_kernel
from framework.kernels.cuda.host.runtime import Kernel, Unit
from framework.kernels.cuda.host.structs import I64, Pointer, Struct
from framework.runtime.adapter import run_on_arrays
from tests.emulator import EMULATOR, EmulatorError
from tests.kernels.cuda.harness import launch_block, normal

BUGS = {
    "kNoBarrierAfterInit": "not seen initialised",
    "kNoFenceAfterInit": "missing proxy fence",
    "kNoWaitForCopy": "missing mbarrier wait|read before it is written",
    "kWrongParity": "missing mbarrier wait|read before it is written|deadlock",
    "kExpectsTooMuch": "deadlock",
    "kNoProxyFence": "missing proxy fence",
    "kProxyFenceAfterArrival": "missing proxy fence",
    "kNoFirstWgmmaFence": "missing wgmma fence",
    "kNoWgmmaFenceAfterUse": "missing wgmma fence",
    "kNoCommit": "missing wgmma wait: a register",
    "kNoWgmmaWait": "missing wgmma wait: a register",
    "kWaitsForTooFew": "missing wgmma wait: a register",
    "kReleasesEarly": "missing (wgmma wait|barrier)",
    "kNoWaitForRelease": "missing (wgmma wait|barrier|mbarrier)|deadlock|more arrivals",
    "kMisalignedOperand": "misaligned wgmma operand",
    "kTooManyRegisters": "deadlock",
}

# 2 (A B^T) C, all 64 x 64. The producer stores A itself, and passes B and C through one buffer.
SOURCE = f"""
#include "hopper_ptx.cuh"
enum Bug {{ kNone, {", ".join(BUGS)} }};
RECORD(ChainParams);
using Params = ChainParams;
struct alignas(1024) Shared {{ uint4 a[64][8], passed[64][8]; Barrier stored, copied, freed; }};

INLINE u64 describe(const void* tile) {{
  return shared_address(tile) / 16 | 1 << 16 | 64ull << 32 | 1ull << 62;
}}

INLINE void arrive_as_warp(Barrier* barrier) {{
  __syncwarp();
  if (lane_index() == 0) arrive(barrier);
}}

INLINE void produce(const Params& p, Shared& s, Bug bug) {{
  for (int n = lane_index(); n < 512; n += 32) s.a[n / 8][n % 8 ^ n / 8 % 8] = p.a[n];
  if (bug != kNoProxyFence && bug != kProxyFenceAfterArrival) fence_async_proxy();
  arrive_as_warp(&s.stored);
  if (bug == kProxyFenceAfterArrival) fence_async_proxy();
  if (lane_index() != 0) return;
  arrive_expecting(&s.copied, bug == kExpectsTooMuch ? 8208 : 8192);
  copy_box(s.passed, &p.b, 0, 0, 0, 0, &s.copied);
  if (bug != kNoWaitForRelease) await_phase(&s.freed, 0);
  arrive_expecting(&s.copied, 8192);
  copy_box(s.passed, &p.c, 0, 0, 0, 0, &s.copied);
}}

INLINE void consume(const Params& p, Shared& s, Bug bug) {{
  float dots[2][16], sums[2][16];
  unsigned pairs[4][4];
  await_phase(&s.stored, 0);
  if (bug != kNoWaitForCopy) await_phase(&s.copied, bug == kWrongParity);
  const u64 a = describe(s.a) + 8 * (bug == kMisalignedOperand), b = describe(s.passed);
  if (bug != kNoFirstWgmmaFence) wgmma_fence();
  wgmma_dots<false>(dots, a, b, Half{{}});
  UNROLL for (int k = 1; k < 4; ++k) wgmma_dots<true>(dots, a + 2 * k, b + 2 * k, Half{{}});
  if (bug != kNoCommit) wgmma_commit();
  if (bug == kReleasesEarly) arrive_as_warp(&s.freed), await_phase(&s.copied, 1);
  if (bug != kNoWgmmaWait) bug == kWaitsForTooFew ? wgmma_wait<1>() : wgmma_wait<0>();
  pin(dots);
  UNROLL for (int n = 0; n < 16; ++n) {{
    const float* pair = &dots[n % 2][n / 2 * 2];
    pairs[n / 4][n % 4] = pack_pair(2 * pair[0], 2 * pair[1], Half{{}});
    sums[0][n] = sums[1][n] = 0;
  }}
  if (bug != kReleasesEarly) arrive_as_warp(&s.freed), await_phase(&s.copied, 1);
  pin(sums), pin(pairs);
  if (bug != kNoWgmmaFenceAfterUse) wgmma_fence();
  UNROLL for (int k = 0; k < 4; ++k) wgmma_sums(sums, pairs[k], b + 128 * k, Half{{}});
  wgmma_commit(), wgmma_wait<0>(), pin(sums);
  UNROLL for (int n = 0; n < 32; ++n) {{
    const int row = warp_index() * 16 + lane_index() / 4 + n / 16 * 8, c = n % 16;
    p.out[row * 64 + c / 2 * 8 + lane_index() % 4 * 2 + c % 2] = sums[n / 16][c];
  }}
}}

extern "C" __global__ void __launch_bounds__(256, 1) chain(const __grid_constant__ Params p) {{
  const Bug bug = PLANTED;
  Shared& s = *reinterpret_cast<Shared*>(shared_memory() + -shared_address(shared_memory()) % 1024);
  if (threadIdx.x == 0) {{
    init_barrier(&s.stored, 1), init_barrier(&s.copied, 1), init_barrier(&s.freed, 4);
    if (bug != kNoFenceAfterInit) fence_async_proxy();
  }}
  if (bug != kNoBarrierAfterInit) __syncthreads();
  if (bug == kTooManyRegisters) grow_registers<256>();
  if (warp_index() < 4) consume(p, s, bug);
  if (warp_index() == 4) produce(p, s, bug);
}}
"""
A, B, C = (normal((1, rows, 1, 64), FLOAT16, seed) for seed, rows in enumerate((64, 50, 64)))


class ChainParams(Struct, alignment=64):
    b: TensorMap
    c: TensorMap
    a: Annotated[Pointer, "const uint4*"]
    out: Annotated[Pointer, "float*"]
    bug: I64


def chain_unit(planted):
    return Unit("chain.cu", generated=(("chain.cu", SOURCE.replace("PLANTED", planted)),))


def chain(target, xp, bug=None):
    """B has only 50 rows, so the copy engine must supply zeros."""
    # One build serves all the bugs. A GPU gets a build with none, and no branch among the products.
    unit = chain_unit("Bug(p.bug)" if target is EMULATOR else "kNone")

    def add_steps(program, a, b, c, out):
        number = [None, *BUGS].index(bug)
        arguments = ChainParams(b=tensor_map(b, 64), c=tensor_map(c, 64), a=a, out=out, bug=number)
        launch_kernel(program, Kernel(unit, "chain", 256, 18 << 10), 1, arguments)

    out = xp.zeros((64, 64), np.float32)
    run_on_arrays(add_steps, *map(target.to_device, (A, B, C)), out)
    return target.to_host(out)


def test_sound_kernel(cuda, xp):
    """On a GPU, this is where a misread layout shows first."""
    if device_of(xp.zeros(1)).capability != 90:
        pytest.skip("not a Hopper GPU")
    a, b, c = (x[0, :, 0].astype(np.float64) for x in (A, B, C))
    wanted = 2 * a @ b.T @ c[:50]
    assert np.linalg.norm(chain(cuda, xp) - wanted) < 1e-3 * np.linalg.norm(wanted)


@pytest.mark.parametrize("bug", BUGS)
def test_planted_bug_is_caught(emulated, bug):
    before = chain(EMULATOR, emulated)
    with pytest.raises(EmulatorError, match=BUGS[bug]):
        chain(EMULATOR, emulated, bug)
    assert np.array_equal(chain(EMULATOR, emulated), before), "a fault must not outlast its launch"


def test_a_map_that_the_driver_would_refuse(emulated):
    array = emulated.zeros((1, 8, 1, 68), FLOAT16)[..., :64]
    with pytest.raises(RuntimeError, match=r"CUDA error 1: no tensor map"):
        run_on_arrays(lambda program, view: program.record(tensor_map(view, 64).opaque), array)


LANE_BUGS = {
    "kOneLaneNeverArrives": "deadlock",
    "kOneLaneArrivesForAll": "missing barrier|read before it is written",
    "kOneLaneWritesLate": "missing barrier|read before it is written",
    "kOneLaneReadsLate": "missing barrier",
    "kNoWaitForWriter": "missing barrier|read before it is written",
    "kNoWaitForReader": "missing barrier|deadlock",
}

# Warp 0 passes three rounds of numbers to warp 1. Each lane arrives for itself, with no __syncwarp.
RELAY = f"""
#include "hopper_ptx.cuh"
enum Bug {{ kNone, {", ".join(LANE_BUGS)} }};
struct Params {{ int* out; i64 bug; }};
struct Shared {{ int passed[32]; Barrier filled, freed; }};

extern "C" __global__ void relay(const Params p) {{
  Shared& s = *reinterpret_cast<Shared*>(shared_memory());
  const int lane = lane_index();
  auto is_planted = [&](Bug bug) {{ return p.bug == bug && lane == 5; }};
  if (threadIdx.x == 0) {{
    init_barrier(&s.filled, p.bug == kOneLaneArrivesForAll ? 1 : 32), init_barrier(&s.freed, 32);
  }}
  __syncthreads();
  for (int round = 0; round < 3; ++round) {{
    if (warp_index() == 0) {{
      if (p.bug != kNoWaitForReader) await_phase(&s.freed, ~round & 1);
      if (!is_planted(kOneLaneWritesLate)) s.passed[lane] = 32 * round + lane;
      const bool is_spoken_for = p.bug == kOneLaneArrivesForAll && lane != 31;
      if (!is_spoken_for && !is_planted(kOneLaneNeverArrives)) arrive(&s.filled);
      if (is_planted(kOneLaneWritesLate)) s.passed[lane] = 32 * round + lane;
    }} else {{
      if (p.bug != kNoWaitForWriter) await_phase(&s.filled, round & 1);
      if (is_planted(kOneLaneReadsLate)) arrive(&s.freed);
      p.out[32 * round + lane] = s.passed[31 - lane];
      if (!is_planted(kOneLaneReadsLate)) arrive(&s.freed);
    }}
  }}
}}
"""


def relay(target, xp, bug=None):
    out = xp.zeros((3, 32), np.int32)
    unit = Unit("relay.cu", generated=(("relay.cu", RELAY),))
    launch_block(Kernel(unit, "relay", 64, 256), out, out.data.ptr, [None, *LANE_BUGS].index(bug))
    return target.to_host(out)


def test_lanes_that_arrive_for_themselves(cuda, xp):
    if device_of(xp.zeros(1)).capability != 90:
        pytest.skip("not a Hopper GPU")
    assert np.array_equal(relay(cuda, xp), np.arange(96).reshape(3, 32)[:, ::-1])


@pytest.mark.parametrize("bug", LANE_BUGS)
def test_planted_bug_of_one_lane_is_caught(emulated, bug):
    with pytest.raises(EmulatorError, match=LANE_BUGS[bug]):
        relay(EMULATOR, emulated, bug)
    assert relay(EMULATOR, emulated)[2, 0] == 95, "a fault must not outlast its launch"
