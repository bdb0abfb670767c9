#include "ops/deform_conv/stepwise.cuh"

namespace trtconv {

template bool try_stepwise_loader<3>(const DeformConvLaunch& launch);

}  // namespace trtconv
