#include "ops/deform_conv/deform_conv.h"

namespace trtconv {

namespace {

// Whole steps are the quickest, then halves and quarters. With few outputs, a step that is mostly full beats quarters.
bool try_stepwise_loaders(const DeformConvLaunch& launch) {
  const bool nearly_whole = HalfTypes::contains(launch.input.type) && launch.span() > 32 && launch.columns() <= 64;
  return try_stepwise_loader<2, 8, DeformConvTypes>(launch) || try_stepwise_loader<3, 8, DeformConvTypes>(launch) ||
         try_stepwise_loader<2, 4, DeformConvTypes>(launch) || try_stepwise_loader<3, 4, HalfTypes>(launch) ||
         (!nearly_whole && try_stepwise_loader<2, 2, DeformConvTypes>(launch)) || try_partial_steps(launch);
}

}  // namespace

void launch_deform_conv(const DeformConvLaunch& launch) {
  if (!(try_depthwise_kernel(launch) || try_channelwise_kernel(launch) || try_stored_columns(launch) ||
        try_pieces(launch) || try_stepwise_loaders(launch) || try_windowed_loader(launch)))
    launch_vectorwise_loader(launch);
}

}  // namespace trtconv
