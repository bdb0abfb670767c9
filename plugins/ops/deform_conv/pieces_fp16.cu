#include "ops/deform_conv/pieces.cuh"

namespace trtconv::pieces {

template void launch<__half>(const DeformConvLaunch&, const Plan&);

}  // namespace trtconv::pieces
