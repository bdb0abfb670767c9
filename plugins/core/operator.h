// The contract that an operator fulfils once, and that every adapter exposes.
#pragma once

#include <memory>
#include <vector>

#include "core/attributes.h"
#include "core/tensor.h"

namespace trtconv {

// How products are computed. Sums are always FP32.
enum class Arithmetic { kFp32, kTf32, kFp16, kBf16 };

// What a tensor is for, which settles the types and layouts that it may have.
enum class Role {
  kFeatures,   // The arithmetic's type. Linear or channels-last.
  kPositions,  // FP32 or the arithmetic's type. Linear or channels-last.
  kWeights,    // The arithmetic's type. Linear.
  kFloats,     // FP32. Linear.
  kIndices,    // int32. Linear.
};

struct Port {
  const char* name;
  Role role;
  bool optional = false;
  bool channels_first = true;  // False if axis 1 is not the channels, so that it is only ever linear.
};

// One choice among the kernels that could run a layer. Zeros leave it to the rule.
struct Tactic {
  int32_t tile_columns = 0;
  int32_t splits = 0;
  bool portable = false;  // Keeps to the instructions that every supported GPU has.
};

struct Call {
  Arithmetic arithmetic;
  Tensors inputs;
  Tensors outputs;
  void* workspace = nullptr;
  size_t workspace_bytes = 0;
  cudaStream_t stream = nullptr;
  Tactic tactic;
};

// Immutable, and shared between threads. Its constructor takes the attributes and checks them.
class Operator {
 public:
  virtual ~Operator() = default;

  // Checks the inputs' shapes, which may be symbolic, and gives the outputs'.
  virtual std::vector<Shape> output_shapes(const Tensors& inputs) const = 0;
  // Must not shrink as a dimension grows: an engine asks once, with its largest shapes.
  virtual size_t workspace_bytes(const Call&) const { return 0; }
  // Whether a Tactic's tile and splits change what is launched.
  virtual bool has_tactics() const { return false; }
  // Only launches: no allocation, no synchronisation, no copy to the host. Not called if every output is empty.
  virtual void launch(const Call& call) const = 0;
};

struct OperatorSpec {
  const char* name;
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::vector<const char*> attributes;
  std::unique_ptr<Operator> (*create)(const Attributes&);
};

template <class Op>
std::unique_ptr<Operator> make_operator(const Attributes& attributes) {
  return std::make_unique<Op>(attributes);
}

// Every operator of the library (ops/registry.cpp).
TRTCONV_EXPORT const std::vector<OperatorSpec>& operator_specs();

}  // namespace trtconv
