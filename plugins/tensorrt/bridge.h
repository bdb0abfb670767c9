// What the V2 and V3 adapters share: a layer, spoken to in TensorRT's types.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/layer.h"
#include "tensorrt/interface.h"

namespace trtconv::tensorrt {

// Logs the thread's last error under the layer's name.
void report_failure(const char* layer_name) noexcept;

// Runs `body`, and returns TensorRT's status for it.
template <class Body>
int32_t attempt(const char* layer_name, Body&& body) noexcept {
  if (guarded(body)) return 0;
  report_failure(layer_name);
  return 1;
}

// The attributes that an operator's creator announces to the ONNX parser.
class FieldNames {
 public:
  explicit FieldNames(const OperatorSpec& spec);
  const nv::PluginFieldCollection* collection() const { return &collection_; }

 private:
  std::vector<nv::PluginField> fields_;
  nv::PluginFieldCollection collection_;
};

// Cheap to copy. The functions that return a status log what went wrong.
class Bridge {
 public:
  static Bridge from_fields(const OperatorSpec& spec, const char* name, const nv::PluginFieldCollection* fields);
  static Bridge from_blob(const OperatorSpec& spec, const char* name, const void* data, size_t bytes);

  const char* name() const { return name_.c_str(); }
  const char* operator_name() const { return layer_->spec().name; }
  const std::string& blob() const { return blob_; }
  bool has_tactics() const { return layer_->has_tactics(); }
  int32_t output_count() const { return layer_->output_count(); }

  nv::DataType output_type(int32_t index) const noexcept;
  bool supports(int32_t position, const nv::PluginTensorDesc& tensor) const noexcept;
  int32_t output_shapes(const nv::DimsExprs* inputs, int32_t input_count, nv::DimsExprs* outputs,
                        nv::IExprBuilder& builder) const noexcept;

  // `Description` is PluginTensorDesc, or DynamicPluginTensorDesc, of which the largest shapes count.
  template <class Description>
  size_t workspace_bytes(const Description* inputs, const Description* outputs) const noexcept {
    size_t bytes = 0;
    attempt(name(), [&] { bytes = layer_->workspace_bytes(tensors(inputs, outputs)); });
    return bytes;
  }
  int32_t check(const nv::PluginTensorDesc* inputs, const nv::PluginTensorDesc* outputs) const noexcept;
  int32_t enqueue(const nv::PluginTensorDesc* input_descriptions, const nv::PluginTensorDesc* output_descriptions,
                  const void* const* inputs, void* const* outputs, void* workspace, cudaStream_t stream,
                  Tactic tactic = {}) const noexcept;

 private:
  Bridge(std::shared_ptr<const Layer> layer, const char* name);

  static Tensor to_tensor(const nv::PluginTensorDesc& description);
  static Tensor to_tensor(const nv::DynamicPluginTensorDesc& description);

  template <class Description>
  std::vector<Tensor> tensors(const Description* inputs, const Description* outputs) const {
    std::vector<Tensor> all;
    for (int i = 0; i < layer_->input_count(); ++i) all.push_back(to_tensor(inputs[i]));
    for (int i = 0; i < layer_->output_count(); ++i) all.push_back(to_tensor(outputs[i]));
    return all;
  }

  std::shared_ptr<const Layer> layer_;
  std::string name_;
  std::string blob_;
};

std::unique_ptr<Creator> make_v2_creator(const OperatorSpec& spec);
std::unique_ptr<Creator> make_v3_creator(const OperatorSpec& spec);

// A node without a `plugin_version` gets the newest interface of its TensorRT. Where there are both, V2 is "v2".
constexpr const char* kDefaultPluginVersion = "1";
constexpr const char* kV2PluginVersion = TRTCONV_PLUGIN_V3 ? "v2" : kDefaultPluginVersion;

}  // namespace trtconv::tensorrt
