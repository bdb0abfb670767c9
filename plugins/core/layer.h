#pragma once

#include <string>
#include <string_view>

#include "core/operator.h"

namespace trtconv {

// An operator with its attributes, arithmetic and input types: what an adapter wraps.
//
// Hosts have no optional inputs, so a layer's tensors are numbered as a host sees them: the inputs that are present,
// then the outputs. The attribute `input_types` says which are present.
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
  bool has_tactics() const { return operator_->has_tactics(); }
  // The layout to ask of an engine for a tensor of this rank.
  Layout preferred_layout(int position, int rank) const;

  // Reads only the shapes of `inputs`.
  std::vector<Shape> output_shapes(const std::vector<Tensor>& inputs) const;
  // Checks the types, layouts and shapes of the inputs and outputs.
  void check(const std::vector<Tensor>& tensors) const;
  // Enough for these shapes and all smaller ones.
  size_t workspace_bytes(const std::vector<Tensor>& tensors) const;
  void launch(const std::vector<Tensor>& tensors, void* workspace, cudaStream_t stream, Tactic tactic = {}) const;

 private:
  struct Binding {
    const Port* port;
    int index;  // Among the declared inputs or outputs.
    DataType type;
  };

  Call bind(const std::vector<Tensor>& tensors) const;
  Call checked_call(const std::vector<Tensor>& tensors) const;

  const OperatorSpec& spec_;
  Attributes attributes_;
  int32_t version_;
  Precision precision_;
  std::vector<Binding> bindings_;
  int input_count_;
  std::unique_ptr<Operator> operator_;
};

}  // namespace trtconv
