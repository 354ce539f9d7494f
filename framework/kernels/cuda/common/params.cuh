// The parts of a problem, which attention/shared/records.py declares.
#pragma once
#include "arrays.cuh"

RECORD(Matrix);
RECORD(Side);
RECORD(Layout);
RECORD(Window);
RECORD(MaskTensor);
RECORD(Paging);
RECORD(Results);
RECORD(Partials);

struct ListedTile {
  int b, rank;
};

RECORD(Schedule);
