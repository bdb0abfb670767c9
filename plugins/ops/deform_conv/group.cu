#include "ops/deform_conv/stepwise.cuh"

namespace trtconv {

void launch_stepwise_group(const std::vector<DeformConvLaunch>& launches) {
  dispatch_dtype(HalfTypes{}, launches.front().input.type, [&](auto element) {
    using T = decltype(element);
    using Loader = StepwiseDeformLoader<T, 2, false>;
    gemm::launch_several<Loader, gemm::FusedEpilogue<T>>(launches.size(), [&](size_t index, auto visit) {
      describe_deformable(launches[index], Loader(launches[index]), visit);
    });
  });
}

}  // namespace trtconv
