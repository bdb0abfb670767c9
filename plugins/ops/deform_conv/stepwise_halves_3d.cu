#include "ops/deform_conv/stepwise.cuh"

namespace trtconv {

template bool try_stepwise_loader<3, 4, HalfTypes>(const DeformConvLaunch& launch);

}  // namespace trtconv
