#include "ops/deform_conv/loader.cuh"
#include "ops/deform_conv/windowed_loader.cuh"

namespace trtconv {

void launch_deform_conv_2d(const DeformConvLaunch& launch) {
  with_element(launch.input.type, [&](auto element) {
    using T = decltype(element);
    const WindowedDeformLoader<T> windowed(launch);
    windowed.suits(launch) ? run_deform_loader(launch, windowed) : launch_deform_conv<T, 2>(launch);
  });
}

}  // namespace trtconv
