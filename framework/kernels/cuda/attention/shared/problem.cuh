// What the forward and backward tile kernels all take.
#pragma once
#include "dropout.cuh"
#include "hook_programs.cuh"
#include "params.cuh"

struct Problem {
  Layout layout;
  Matrix query, key, value;
  Window window;
  MaskTensor mask;
  Paging paging;
  Dropout dropout;
  alignas(8) Real dropout_gain;
  alignas(8) Real scale;
  hook::Arguments hook;
};
