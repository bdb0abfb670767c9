#include "ops/masked_conv/problem.cuh"

namespace trtconv {

// The code for a background slows down the layers that have none, so in half types only the group's kernels hold it.
void launch_masked_conv(const MaskedConvLaunch& launch) {
  if (launch.background && HalfTypes::contains(launch.input.type)) return launch_masked_group({launch});
  dispatch_dtype(MaskedConvTypes{}, launch.input.type, [&](auto element) {
    using T = decltype(element);
    using Pixels = std::conditional_t<std::is_same_v<T, float>, PixelsOnBackground, ListedPixels>;
    describe_masked<T, Pixels>(launch, gemm::launch<WindowLoader<T, Pixels>, MaskedEpilogue<T>>);
  });
}

}  // namespace trtconv
