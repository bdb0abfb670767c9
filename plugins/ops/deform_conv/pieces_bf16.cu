#include "ops/deform_conv/pieces.cuh"

namespace trtconv::pieces {

template void launch<__nv_bfloat16>(const DeformConvLaunch&, const Plan&);

}  // namespace trtconv::pieces
