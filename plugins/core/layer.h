#pragma once

#include <string>
#include <string_view>

#include "core/operator.h"
#include "core/timed_tactic.h"

namespace trtconv {

// An operator with its attributes, arithmetic and input types: what an adapter wraps. Or a group of those.
//
// Hosts have no optional inputs, so a layer's tensors are numbered as a host sees them: the inputs that are present,
// then the outputs. The attribute `input_types` says which are present. A group has all its members' inputs first.
class TRTCONV_EXPORT Layer {
 public:
  Layer(std::string_view operator_name, Attributes attributes);
  Layer(const OperatorSpec& spec, Attributes attributes);

  // The operator's own attributes, and those that every layer has.
  static std::vector<const char*> attribute_names(const OperatorSpec& spec);

  const OperatorSpec& spec() const { return spec_; }
  // As they were given, without the defaults.
  const Attributes& attributes() const { return attributes_; }
  int input_count() const { return input_count_; }
  int output_count() const { return static_cast<int>(bindings_.size()) - input_count_; }
  DataType type(int position) const { return bindings_.at(position).type; }
  // Whether TensorRT should time tiles, on its arbitrary data.
  bool has_tactics() const { return !timed_ && members_.front().op->has_tactics(); }
  // The layout to ask of an engine for a tensor of this rank.
  Layout preferred_layout(int position, int rank) const;

  // Reads only the shapes of `inputs`.
  std::vector<Shape> output_shapes(const std::vector<Tensor>& inputs) const;
  // Checks the types, layouts and shapes of the inputs and outputs.
  void check(const std::vector<Tensor>& tensors) const;
  // Enough for these shapes and all smaller ones.
  size_t workspace_bytes(const std::vector<Tensor>& tensors) const;
  // `name` is for the log of kernels. Without one it is the operator's.
  void launch(const std::vector<Tensor>& tensors, void* workspace, cudaStream_t stream, Tactic tactic = {},
              const char* name = nullptr) const;

 private:
  struct Binding {
    const Port* port;
    int member;
    int index;  // Among the declared inputs or outputs.
    DataType type;
  };
  struct OwnedMember {
    std::unique_ptr<Operator> op;
    int32_t version;
  };

  void add_member(const Attributes& attributes);
  Members bind(const std::vector<Tensor>& tensors) const;
  Members checked_calls(const std::vector<Tensor>& tensors) const;
  // From one branch's workspace to the next.
  static size_t branch_bytes(const Members& members);
  int branches() const;

  const OperatorSpec& spec_;
  Attributes attributes_;
  const OperatorSpec* member_spec_;
  Precision precision_;
  TimedTactic timed_;
  std::vector<Binding> bindings_;
  int input_count_;
  std::vector<OwnedMember> members_;
};

}  // namespace trtconv
