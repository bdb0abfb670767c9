#include "ops/deform_conv/loader.cuh"
#include "ops/deform_conv/windowed_loader.cuh"

namespace trtconv {

void launch_deform_conv_2d(const DeformConvLaunch& launch) {
  with_element(launch.input.type, [&](auto element) {
    using T = decltype(element);
    const auto try_window = [&](const auto& loader) {
      return loader.suits(launch) && (run_deform_loader(launch, loader), true);
    };
    if (!try_window(WindowedDeformLoader<T, sizeof(T) == 2>(launch)) &&
        !try_window(WindowedDeformLoader<T, false>(launch)))
      launch_deform_conv<T, 2>(launch);
  });
}

}  // namespace trtconv
