#include "ops/deform_conv/loader.cuh"

template void trtconv::launch_deform_conv<trtconv::DataType::kHalf, 2>(const DeformConvLaunch&);
