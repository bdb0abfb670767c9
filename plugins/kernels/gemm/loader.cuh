// What the two main loops ask of a loader, which says what A is in out = A * weights.
//
// A loader is a kernel argument. It derives from LoaderDefaults, and has:
//   Element             The type of the features and weights.
//   rows()              The number of rows of the GEMM.
//   output_pixel(row)   Where a row's result goes.
//   Cursor(loader, work, first slot), whose fetch<kLoads>(slot, next slot, writer) writes the thread's vector of each
//   of its rows for one step, with at most kLoads vectors in registers at once. Rows past the end may hold anything,
//   but must read nothing out of bounds.
#pragma once

#include "kernels/gemm/schedule.cuh"

namespace trtconv::gemm {

struct LoaderDefaults {
  // True if it only copies, so that a deep pipeline pays. False if it computes.
  static constexpr bool kCopies = true;
  // True if `rows()` may be less than the capacity that the host knows.
  static constexpr bool kRowsOnDevice = false;
  // True if it is only used where a group's channels fill whole steps.
  static constexpr bool kWholeSteps = false;
  // True if fetching one step also gives the next ones, which wait in registers. The same threads then fetch all steps.
  static constexpr bool kKeepsSteps = false;
  // About how many cycles a multiprocessor spends on one step of A.
  static constexpr int kStepCycles = 410;
  // The tiles and the loops that are worth compiling.
  static constexpr int kNarrowestTile = 32;
  static constexpr int kWidestTile = 256;
  static constexpr bool kPortableLoop = true;
  static constexpr bool kHopperLoop = true;
  // Shared memory of the loader's own, in the Hopper loop. Every producer then calls the cursor's
  // enter(slot, memory, producers) before every step, whoever fetches it.
  static constexpr int kSharedBytes = 0;
};

}  // namespace trtconv::gemm
