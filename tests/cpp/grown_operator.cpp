// An operator whose second version added an attribute and a kernel with more scratch. It has 20 inputs and 14 outputs,
// takes FP32 alone, and launches nothing.
#include "capi/trtconv.h"
#include "core/layer.h"
#include "kernels/workspace.h"

namespace trtconv {
namespace {

constexpr int kInputs = 20, kOutputs = 14;

class Grown final : public Operator {
 public:
  explicit Grown(const Attributes& attributes) : scratch_bytes_(attributes.integer("scratch_bytes", 0)) {}

  std::vector<Shape> output_shapes(const Tensors& in) const override {
    return std::vector<Shape>(kOutputs, in.back().shape);
  }
  size_t workspace_bytes(const Call& call) const override { return call.version >= 2 ? 1024 : 256; }
  void launch(const Call& call) const override { Scratch(call).take<char>(scratch_bytes_); }

 private:
  int scratch_bytes_;
};

const OperatorSpec kSpec = {"Grown",
                            /*version=*/2,
                            {DataType::kFloat},
                            std::vector<Port>(kInputs, {"input", Role::kFeatures}),
                            std::vector<Port>(kOutputs, {"output", Role::kFeatures}),
                            {{"scratch_bytes", 256}},
                            make_operator<Grown>};

}  // namespace
}  // namespace trtconv

// Launches a node that has the attribute `name`, unless that is null. Returns null, or why it was refused.
extern "C" TRTCONV_API const char* launch_grown(int version, const char* arithmetic, const char* name, int value) {
  using namespace trtconv;
  const bool done = guarded([&] {
    Attributes attributes;
    attributes.set("version", Attributes::Ints{version});
    attributes.set("arithmetic", std::string(arithmetic));
    attributes.set("input_types", Attributes::Ints(kInputs, TRTCONV_FLOAT));
    if (name) attributes.set(name, Attributes::Ints{value});
    alignas(16) char memory[1024];
    const std::vector<Tensor> tensors(kInputs + kOutputs, {{3}, DataType::kFloat, Layout::kLinear, memory});
    Layer(kSpec, attributes).launch(tensors, memory, nullptr);
  });
  return done ? nullptr : last_error();
}
