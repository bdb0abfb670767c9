// Any operator as an IPluginV2DynamicExt.
#include <cstring>

#include "tensorrt/bridge.h"

namespace trtconv::tensorrt {
namespace {

class PluginV2 final : public nv::IPluginV2DynamicExt {
 public:
  explicit PluginV2(Bridge bridge) : bridge_(std::move(bridge)) {}

  const char* getPluginType() const noexcept override { return bridge_.operator_name(); }
  const char* getPluginVersion() const noexcept override { return kV2PluginVersion; }
  const char* getPluginNamespace() const noexcept override { return ""; }
  void setPluginNamespace(const char*) noexcept override {}

  int32_t initialize() noexcept override { return 0; }
  void terminate() noexcept override {}
  void destroy() noexcept override { delete this; }
  PluginV2* clone() const noexcept override {
    PluginV2* copy = nullptr;
    attempt(bridge_.name(), [&] { copy = new PluginV2(bridge_); });
    return copy;
  }

  size_t getSerializationSize() const noexcept override { return bridge_.blob().size(); }
  void serialize(void* buffer) const noexcept override {
    std::memcpy(buffer, bridge_.blob().data(), bridge_.blob().size());
  }

  int32_t getNbOutputs() const noexcept override { return bridge_.output_count(); }
  nv::DataType getOutputDataType(int32_t index, const nv::DataType*, int32_t) const noexcept override {
    return bridge_.output_type(index);
  }
  nv::DimsExprs getOutputDimensions(int32_t index, const nv::DimsExprs* inputs, int32_t input_count,
                                    nv::IExprBuilder& builder) noexcept override {
    std::vector<nv::DimsExprs> outputs(bridge_.output_count());
    if (bridge_.output_shapes(inputs, input_count, outputs.data(), builder) != 0) return {-1, {}};
    return outputs[index];
  }
  bool supportsFormatCombination(int32_t position, const nv::PluginTensorDesc* tensors, int32_t,
                                 int32_t) noexcept override {
    return bridge_.supports(position, tensors[position]);
  }
  void configurePlugin(const nv::DynamicPluginTensorDesc*, int32_t, const nv::DynamicPluginTensorDesc*,
                       int32_t) noexcept override {}
  size_t getWorkspaceSize(const nv::PluginTensorDesc* inputs, int32_t, const nv::PluginTensorDesc* outputs,
                          int32_t) const noexcept override {
    return bridge_.workspace_bytes(inputs, outputs);
  }
  int32_t enqueue(const nv::PluginTensorDesc* input_descriptions, const nv::PluginTensorDesc* output_descriptions,
                  const void* const* inputs, void* const* outputs, void* workspace,
                  cudaStream_t stream) noexcept override {
    return bridge_.enqueue(input_descriptions, output_descriptions, inputs, outputs, workspace, stream);
  }

 private:
  Bridge bridge_;
};

class CreatorV2 final : public nv::IPluginCreator {
 public:
  explicit CreatorV2(const OperatorSpec& spec) : spec_(spec), field_names_(spec) {}

  const char* getPluginName() const noexcept override { return spec_.name; }
  const char* getPluginVersion() const noexcept override { return kV2PluginVersion; }
  const char* getPluginNamespace() const noexcept override { return ""; }
  void setPluginNamespace(const char*) noexcept override {}
  const nv::PluginFieldCollection* getFieldNames() noexcept override { return field_names_.collection(); }

  nv::IPluginV2* createPlugin(const char* name, const nv::PluginFieldCollection* fields) noexcept override {
    PluginV2* plugin = nullptr;
    attempt(name, [&] { plugin = new PluginV2(Bridge::from_fields(spec_, name, fields)); });
    return plugin;
  }
  nv::IPluginV2* deserializePlugin(const char* name, const void* data, size_t bytes) noexcept override {
    PluginV2* plugin = nullptr;
    attempt(name, [&] { plugin = new PluginV2(Bridge::from_blob(spec_, name, data, bytes)); });
    return plugin;
  }

 private:
  const OperatorSpec& spec_;
  FieldNames field_names_;
};

}  // namespace

std::unique_ptr<Creator> make_v2_creator(const OperatorSpec& spec) { return std::make_unique<CreatorV2>(spec); }

}  // namespace trtconv::tensorrt
