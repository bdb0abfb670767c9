// The tables of types and of precisions. python/trtconv/precisions.py is their twin.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/error.h"

namespace trtconv {

// The values are ONNX's. No port has kInt8: a kernel sees an int32 tensor's bytes as that.
enum class DataType : int32_t { kAbsent = 0, kFloat = 1, kInt8 = 3, kInt32 = 6, kHalf = 10, kBFloat16 = 16 };

struct DataTypeInfo {
  DataType type;
  const char* name;
  size_t bytes;
};

constexpr DataTypeInfo kDataTypes[] = {{DataType::kAbsent, "no type", 4}, {DataType::kFloat, "FP32", 4},
                                       {DataType::kInt8, "INT8", 1},      {DataType::kInt32, "INT32", 4},
                                       {DataType::kHalf, "FP16", 2},      {DataType::kBFloat16, "BF16", 2}};

inline const DataTypeInfo& info_of(DataType type) {
  for (const DataTypeInfo& info : kDataTypes) {
    if (info.type == type) return info;
  }
  fail("this trtconv has no ONNX type ", static_cast<int32_t>(type));
}
inline size_t size_of(DataType type) { return info_of(type).bytes; }
inline const char* name_of(DataType type) { return info_of(type).name; }

// How products are computed: a value of the attribute `arithmetic`.
struct Precision {
  const char* name;
  DataType type;  // Of features and weights.
  bool tensor_cores;
  int compute_capability;  // The least that runs it. TF32 runs as FP32 below 80.
};

constexpr Precision kPrecisions[] = {{"fp32", DataType::kFloat, false, 75},
                                     {"tf32", DataType::kFloat, true, 75},
                                     {"fp16", DataType::kHalf, true, 75},
                                     {"bf16", DataType::kBFloat16, true, 80}};

// The types for which an operator's kernels are compiled. Its spec and its `dispatch_dtype` name the same list.
template <DataType... kTypes>
struct TypeList {
  static constexpr bool contains(DataType type) { return ((type == kTypes) || ...); }
  static std::vector<DataType> all() { return {kTypes...}; }
};

using HalfTypes = TypeList<DataType::kHalf, DataType::kBFloat16>;
using FloatTypes = TypeList<DataType::kFloat, DataType::kHalf, DataType::kBFloat16>;

}  // namespace trtconv
