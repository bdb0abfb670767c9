#include "ops/deform_conv/deform_conv.h"

namespace trtconv {

void launch_deform_conv(const DeformConvLaunch& launch) {
  const auto try_stepwise = launch.rank() == 2 ? try_stepwise_loader<2> : try_stepwise_loader<3>;
  if (!(try_depthwise_kernel(launch) || try_channelwise_kernel(launch) || try_pieces(launch) || try_stepwise(launch) ||
        try_windowed_loader(launch) || try_partial_steps(launch)))
    launch_vectorwise_loader(launch);
}

}  // namespace trtconv
