// Matrices and the cache lie in panels: kPanel outputs side by side, one in each lane, so that no product sums across
// lanes.
#pragma once

#include "npu/kernels/ops.h"
#include "npu/kernels/vector.h"

namespace treadle {

constexpr int kPanelVectors = kPanel / kLanes;

// A gated matrix has this many gate rows in a panel, and then their up rows.
constexpr int kGatedRows = kPanel / 2;

// Where the pack kernels put a source row.
inline int64_t PackedRow(int64_t row, int64_t first_row, bool interleave) {
  return first_row + (interleave ? row / kGatedRows * kPanel + row % kGatedRows : row);
}

}  // namespace treadle
