// Runs a list of steps on 64-bit integers for each element. python/trtconv/operators/integers.py defines the steps.
#include "core/operator.h"
#include "kernels/launching.cuh"

namespace trtconv {
namespace integer_program {

constexpr int kRegisters = 32, kMostInputs = 12, kMostAxes = Shape::kMaxRank - 1;
enum Code {
  kLoad,
  kStore,
  kAdd,
  kSub,
  kMul,
  kDiv,
  kRem,
  kMod,
  kPow,
  kAnd,
  kOr,
  kXor,
  kMin,
  kMax,
  kLess,
  kEqual,
  kWhere,
  kShiftRight,
  kWrap
};

// An input, which is broadcast to the first one's shape.
struct Operand {
  const int* data;
  bool is_whole;
  int strides[kMostAxes];
};

struct Program {
  const int4* steps;
  int length, outputs, rank, elements;
  Divisor sizes[kMostAxes];
  Operand inputs[kMostInputs];
  int* output;

  __device__ int load(uint64_t number, int element) const {
    if (number >= kMostInputs || !inputs[number].data) return 0;
    const Operand& input = inputs[number];
    if (input.is_whole) return input.data[element];
    int offset = 0;
#pragma unroll 1
    for (int axis = rank - 1; axis >= 0; --axis) {
      const auto [outer, place] = sizes[axis].divide(element);
      element = outer, offset += place * input.strides[axis];
    }
    return input.data[offset];
  }
};

// Towards zero. Most divisors are powers of two, and a division of 64 bits takes about 100 instructions.
__device__ inline uint64_t divide(int64_t a, int64_t b) {
  if (b > 0 && (b & (b - 1)) == 0) return (a < 0 ? a + (b - 1) : a) >> (__ffsll(b) - 1);
  return b == 0 ? 0 : b == -1 ? -static_cast<uint64_t>(a) : a / b;
}

__device__ inline uint64_t power(uint64_t base, int64_t exponent) {
  if (exponent < 0 && base != 1 && base != ~uint64_t{0}) return 0;
  uint64_t result = 1;
  for (uint64_t bits = exponent; bits; bits >>= 1, base *= base) result *= bits & 1 ? base : 1;
  return result;
}

// The program is a tensor, so no step is trusted. Sums and products are unsigned, since they wrap.
__global__ __launch_bounds__(kForEachThreads) void run(const __grid_constant__ Program program) {
  pdl_wait();
  const int64_t element = int64_t{blockIdx.x} * kForEachThreads + threadIdx.x;
  if (element >= program.elements) return;
  int64_t registers[kRegisters] = {};
#pragma unroll 1
  for (int i = 0; i < program.length; ++i) {
    const int4 step = __ldg(program.steps + i);
    const auto operand = [&](int place) -> int64_t {
      const int number = step.y >> 8 * place & 0xff;
      if (number < kRegisters) return registers[number];
      return uint64_t{static_cast<uint32_t>(step.w)} << 32 | static_cast<uint32_t>(step.z);
    };
    const int64_t a = operand(0), b = operand(1);
    const uint64_t x = a, y = b;
    uint64_t result = 0;
    switch (const int code = step.x & 0xff) {
      case kLoad: result = int64_t{program.load(x, element)}; break;
      case kStore:
        if (y < program.outputs) program.output[y * program.elements + element] = static_cast<int>(a);
        continue;
      case kAdd: result = x + y; break;
      case kSub: result = x - y; break;
      case kMul: result = x * y; break;
      case kDiv:
      case kRem:
      case kMod:
        result = divide(a, b);
        if (code != kDiv) result = x - result * y;
        if (code == kMod && result != 0 && (static_cast<int64_t>(result) < 0) != (b < 0)) result += y;
        break;
      case kPow: result = power(x, b); break;
      case kAnd: result = x & y; break;
      case kOr: result = x | y; break;
      case kXor: result = x ^ y; break;
      case kMin: result = min(a, b); break;
      case kMax: result = max(a, b); break;
      case kLess: result = a < b; break;
      case kEqual: result = a == b; break;
      case kWhere: result = a ? b : operand(2); break;
      case kShiftRight: result = a >> (y & 63); break;
      case kWrap: result = static_cast<int64_t>(x << (-y & 63)) >> (-y & 63); break;
    }
    registers[step.x >> 8 & (kRegisters - 1)] = result;
  }
}

class IntegerProgram final : public Operator {
 public:
  explicit IntegerProgram(const Attributes& attributes) : outputs_(attributes.integer("results", 1, 1 << 10)) {}

  std::vector<Shape> output_shapes(const Tensors& in) const override {
    in[0].require_rank(2);
    in[0].require_shape({in[0].shape[0], 4});
    const Shape& shape = in[1].shape;
    for (size_t i = 2; i < in.size(); ++i) {
      const int before = shape.rank() - in[i].shape.rank();
      bool fits = before >= 0;
      for (int axis = 0; fits && axis < in[i].shape.rank(); ++axis)
        fits = in[i].shape[axis].may_equal(1) || in[i].shape[axis].may_equal(shape[before + axis]);
      require(fits, in[i].name, " has shape ", in[i].shape, ", which does not broadcast to ", shape);
    }
    Shape output = {outputs_};
    for (int axis = 0; axis < shape.rank(); ++axis) output.append(shape[axis]);
    return {output};
  }

  void launch(const Call& call) const override {
    const Tensor &steps = call.inputs[0], &first = call.inputs[1];
    require(first.volume() <= INT32_MAX && steps.size(0) <= INT32_MAX, "the layer is too large for one launch");
    Program program = {steps.as<int4>(), static_cast<int>(steps.size(0)), outputs_, first.shape.rank(),
                       static_cast<int>(first.volume())};
    program.output = call.outputs[0].as<int>();
    for (int axis = 0; axis < program.rank; ++axis) program.sizes[axis] = Divisor(first.size(axis));
    for (int i = 0; i < kMostInputs; ++i) {
      const Tensor& input = call.inputs[i + 1];
      if (!input) continue;
      program.inputs[i] = {input.as<int>(), input.volume() == program.elements};
      int* strides = program.inputs[i].strides + (program.rank - input.shape.rank());
      for (int axis = 0; axis < input.shape.rank(); ++axis)
        strides[axis] = input.size(axis) == 1 ? 0 : static_cast<int>(input.volume(axis + 1));
    }
    launch_kernel(run, {block_count(program.elements, kForEachThreads), kForEachThreads}, call.stream, program);
  }

 private:
  int outputs_;
};

}  // namespace integer_program

OperatorSpec integer_program_spec() {
  std::vector<Port> inputs = {{"steps", Role::kIndices}, {"input_0", Role::kIndices}};
  for (const char* name : {"input_1", "input_2", "input_3", "input_4", "input_5", "input_6", "input_7", "input_8",
                           "input_9", "input_10", "input_11"})
    inputs.push_back({name, Role::kIndices, true});
  return {"TrtconvIntegerProgram",
          /*version=*/1,
          /*types=*/{},
          inputs,
          {{"output", Role::kIndices}},
          {{"results", 1}},
          make_operator<integer_program::IntegerProgram>};
}

}  // namespace trtconv
