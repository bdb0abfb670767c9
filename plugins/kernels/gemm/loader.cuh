// A loader says what A is in out = A * weights. It derives from LoaderBase, and fulfils LoaderContract.
#pragma once

#include "kernels/gemm/schedule.cuh"

namespace trtconv::gemm {

// A loader overrides the settings in which it differs.
template <class T>
struct LoaderBase {
  using Operand = T;  // The type of A and of the weights.

  // True if it only copies, so that a deep pipeline pays. False if it computes.
  static constexpr bool kCopies = true;
  // True if `rows()` may be less than the capacity that the host knows.
  static constexpr bool kRowsOnDevice = false;
  // True if it is only used where a group's channels fill whole steps.
  static constexpr bool kWholeSteps = false;
  // True if fetching one step also gives the next ones, which wait in registers. The same threads then fetch all steps.
  static constexpr bool kKeepsSteps = false;
  // About how many cycles an SM spends on one step of A.
  static constexpr int kStepCycles = 410;
  // The tiles and the loops that are worth compiling.
  static constexpr int kNarrowestTile = 32;
  static constexpr int kWidestTile = 256;
  static constexpr bool kPortableLoop = true;
  static constexpr bool kHopperLoop = true;
  // Shared memory of the loader's own, in the Hopper loop. Its cursor then needs `enter`.
  static constexpr int kSharedBytes = 0;
};

}  // namespace trtconv::gemm
