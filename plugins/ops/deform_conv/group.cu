#include "ops/deform_conv/stepwise.cuh"

namespace trtconv {

bool try_stepwise_group(const std::vector<DeformConvLaunch>& launches) {
  const DeformConvLaunch& first = launches.front();
  for (const DeformConvLaunch& launch : launches) {
    if (launch.rank() != 2 || launch.span() % 64 != 0 || launch.groups != first.groups ||
        !launch.weight.shape.may_equal(first.weight.shape))
      return false;
  }
  dispatch_dtype(HalfTypes{}, launches.front().input.type, [&](auto element) {
    using T = decltype(element);
    using Loader = StepwiseDeformLoader<T, 2>;
    gemm::launch_several<Loader, gemm::FusedEpilogue<T>>(launches.size(), [&](size_t index, auto visit) {
      describe_deformable(launches[index], Loader(launches[index]), visit);
    });
  });
  return true;
}

}  // namespace trtconv
