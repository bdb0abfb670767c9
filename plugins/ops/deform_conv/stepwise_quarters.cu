#include "ops/deform_conv/stepwise.cuh"

namespace trtconv {

template bool try_stepwise_loader<2, 2, DeformConvTypes>(const DeformConvLaunch& launch);

}  // namespace trtconv
