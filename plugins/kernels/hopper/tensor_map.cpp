#include "kernels/hopper/tensor_map.h"

namespace trtconv::hopper {

CUtensorMap make_tensor_map(const Tensor& tensor, std::initializer_list<Axis> axes) {
  // Asked of the runtime, so that the library loads where there is no driver.
  static const auto encode = [] {
    void* function = nullptr;
    cudaDriverEntryPointQueryResult found;
    check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault, &found),
               "query the driver");
    require(function != nullptr, "the driver is older than CUDA 12");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();

  cuuint64_t sizes[5], strides[5];
  cuuint32_t box[5], steps[5], rank = 0;
  for (const Axis& axis : axes) {
    sizes[rank] = axis.size, strides[rank] = axis.stride * size_of(tensor.type), box[rank] = axis.box * axis.step,
    steps[rank] = axis.step;
    ++rank;
  }
  require(tensor.type == DataType::kFloat || size_of(tensor.type) <= 2, "there is no TMA copy of ",
          name_of(tensor.type));
  const auto type = tensor.type == DataType::kFloat ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                    : size_of(tensor.type) == 2     ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                    : CU_TENSOR_MAP_DATA_TYPE_UINT8;
  const auto swizzle = box[0] * size_of(tensor.type) == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_32B;
  CUtensorMap map;
  const auto describe = [&] {
    return encode(&map, type, rank, tensor.data, sizes, strides + 1, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult status = describe();
  if (status == CUDA_ERROR_INVALID_CONTEXT) {  // On a thread that has made no call which binds one.
    check_cuda(cudaFree(nullptr), "start");
    status = describe();
  }
  require(status == CUDA_SUCCESS, "the driver refused to describe ", tensor.name, " for TMA (error ", status, ")");
  return map;
}

}  // namespace trtconv::hopper
