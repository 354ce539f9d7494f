// A mask tensor's elements, and the summary of each square cell of them.
#pragma once
#include "numbers.cuh"

constexpr int kCellSize = 32;
constexpr unsigned kCellShows = 1;  // some element leaves its key visible
constexpr unsigned kCellAlters = 2;  // some element hides its key or adds to the score

// What faint_cells.cu needs to know of a cell of a float mask.
struct CellLevel {
  unsigned strong_rows;  // a bit for each row that has an element of kStrong or more
  float highest;
};
constexpr float kStrong = -64;
constexpr float kFaint = -1000;  // above this, a cell is not worth trying to skip

// What a mask element adds to the score. Only -inf hides, so finite values stay finite.
template <class T>
INLINE Real bias_of(T element) {
  if constexpr (kSame<T, bool>) {
    return element ? 0 : -infinite();
  } else if constexpr (sizeof(T) > sizeof(Real)) {
    constexpr double kLargest = 3.4028234663852886e38;
    return fabs(element) == infinite() ? element : clamp(element, -kLargest, kLargest);
  } else {
    return widen(element);
  }
}
