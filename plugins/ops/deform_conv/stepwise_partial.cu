#include "ops/deform_conv/stepwise.cuh"

namespace trtconv {

bool try_partial_steps(const DeformConvLaunch& launch) {
  // L1 takes as long for a part of a line as for all of it, so empty vectors cost little unless they are most.
  if (launch.rank() != 2 || !HalfTypes::contains(launch.input.type) || !launch.has_wide_spans()) return false;
  dispatch_dtype(HalfTypes{}, launch.input.type, [&](auto element) {
    run_deform_loader(launch, StepwiseDeformLoader<decltype(element), 2, gemm::kLoadGroupLanes, true>(launch));
  });
  return true;
}

}  // namespace trtconv
