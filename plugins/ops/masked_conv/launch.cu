#include "ops/masked_conv/problem.cuh"

namespace trtconv {

void launch_masked_conv(const MaskedConvLaunch& launch) {
  dispatch_dtype(MaskedConvTypes{}, launch.input.type, [&](auto element) {
    using T = decltype(element);
    describe_masked<T>(launch, gemm::launch<MaskedLoader<T>, MaskedEpilogue<T>>);
  });
}

}  // namespace trtconv
