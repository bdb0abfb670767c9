#include "ops/deform_conv/stepwise.cuh"

namespace trtconv {

template bool try_stepwise_loader<2, 4, DeformConvTypes>(const DeformConvLaunch& launch);

}  // namespace trtconv
