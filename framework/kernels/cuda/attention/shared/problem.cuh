// What the forward and backward tile kernels all take.
#pragma once
#include "dropout.cuh"
#include "hook_programs.cuh"
#include "params.cuh"

RECORD(Problem);
