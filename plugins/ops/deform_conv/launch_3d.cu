#include "ops/deform_conv/loader.cuh"

namespace trtconv {

void launch_deform_conv_3d(const DeformConvLaunch& launch) {
  with_element(launch.input.type, [&](auto element) { launch_deform_conv<decltype(element), 3>(launch); });
}

}  // namespace trtconv
