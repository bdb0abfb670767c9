// Any operator as an IPluginV3.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "tensorrt/bridge.h"

namespace trtconv::tensorrt {
namespace {

// An engine stores one field, which holds the same bytes as a V2 plugin does.
constexpr const char* kBlobField = "blob";

// An engine stores a tactic's position here, so the list may only grow. TensorRT keeps 0 for "none was chosen".
constexpr Tactic kTactics[] = {{}, {}, {32, 0}, {64, 0}, {128, 0}, {256, 0}, {64, 1}, {128, 1}, {256, 1}};
constexpr int32_t kTacticCount = std::size(kTactics);

class PluginV3 final : public nv::IPluginV3,
                       public nv::IPluginV3OneCore,
                       public nv::IPluginV3OneBuild,
                       public nv::IPluginV3OneRuntime {
 public:
  explicit PluginV3(Bridge bridge, Tactic tactic = {})
      : bridge_(std::move(bridge)),
        tactic_(tactic),
        cache_id_(std::to_string(std::hash<std::string>()(bridge_.blob()))),
        blob_field_{kBlobField, bridge_.blob().data(), nv::PluginFieldType::kINT8,
                    static_cast<int32_t>(bridge_.blob().size())},
        stored_fields_{1, &blob_field_} {}

  nv::IPluginCapability* getCapabilityInterface(nv::PluginCapabilityType type) noexcept override {
    switch (type) {
      case nv::PluginCapabilityType::kCORE: return static_cast<nv::IPluginV3OneCore*>(this);
      case nv::PluginCapabilityType::kBUILD: return static_cast<nv::IPluginV3OneBuild*>(this);
      case nv::PluginCapabilityType::kRUNTIME: return static_cast<nv::IPluginV3OneRuntime*>(this);
    }
    return nullptr;
  }
  nv::IPluginV3* clone() noexcept override {
    PluginV3* copy = nullptr;
    attempt(bridge_.name(), [&] { copy = new PluginV3(bridge_, tactic_); });
    return copy;
  }

  const char* getPluginName() const noexcept override { return bridge_.operator_name(); }
  const char* getPluginVersion() const noexcept override { return kDefaultPluginVersion; }
  const char* getPluginNamespace() const noexcept override { return ""; }

  int32_t getNbOutputs() const noexcept override { return bridge_.output_count(); }
  int32_t getOutputDataTypes(nv::DataType* types, int32_t count, const nv::DataType*, int32_t) const noexcept override {
    for (int32_t i = 0; i < count; ++i) types[i] = bridge_.output_type(i);
    return 0;
  }
  int32_t getOutputShapes(const nv::DimsExprs* inputs, int32_t input_count, const nv::DimsExprs*, int32_t,
                          nv::DimsExprs* outputs, int32_t, nv::IExprBuilder& builder) noexcept override {
    return bridge_.output_shapes(inputs, input_count, outputs, builder);
  }
  bool supportsFormatCombination(int32_t position, const nv::DynamicPluginTensorDesc* tensors, int32_t,
                                 int32_t) noexcept override {
    return bridge_.supports(position, tensors[position].desc);
  }
  int32_t configurePlugin(const nv::DynamicPluginTensorDesc*, int32_t, const nv::DynamicPluginTensorDesc*,
                          int32_t) noexcept override {
    return 0;
  }
  size_t getWorkspaceSize(const nv::DynamicPluginTensorDesc* inputs, int32_t,
                          const nv::DynamicPluginTensorDesc* outputs, int32_t) const noexcept override {
    return bridge_.workspace_bytes(inputs, outputs);
  }

  int32_t getNbTactics() noexcept override { return bridge_.has_tactics() ? kTacticCount - 1 : 0; }
  int32_t getValidTactics(int32_t* tactics, int32_t count) noexcept override {
    std::iota(tactics, tactics + count, 1);
    return 0;
  }
  const char* getTimingCacheID() noexcept override { return cache_id_.c_str(); }
  int32_t setTactic(int32_t number) noexcept override {
    tactic_ = number >= 0 && number < kTacticCount ? kTactics[number] : Tactic{};
    return 0;
  }

  nv::IPluginV3* attachToContext(nv::IPluginResourceContext*) noexcept override { return clone(); }
  const nv::PluginFieldCollection* getFieldsToSerialize() noexcept override { return &stored_fields_; }
  int32_t onShapeChange(const nv::PluginTensorDesc* inputs, int32_t, const nv::PluginTensorDesc* outputs,
                        int32_t) noexcept override {
    return bridge_.check(inputs, outputs);
  }
  int32_t enqueue(const nv::PluginTensorDesc* input_descriptions, const nv::PluginTensorDesc* output_descriptions,
                  const void* const* inputs, void* const* outputs, void* workspace,
                  cudaStream_t stream) noexcept override {
    return bridge_.enqueue(input_descriptions, output_descriptions, inputs, outputs, workspace, stream, tactic_);
  }

 private:
  Bridge bridge_;
  Tactic tactic_;
  std::string cache_id_;
  nv::PluginField blob_field_;
  nv::PluginFieldCollection stored_fields_;
};

class CreatorV3 final : public nv::IPluginCreatorV3One {
 public:
  explicit CreatorV3(const OperatorSpec& spec) : spec_(spec), field_names_(spec) {}

  const char* getPluginName() const noexcept override { return spec_.name; }
  const char* getPluginVersion() const noexcept override { return kDefaultPluginVersion; }
  const char* getPluginNamespace() const noexcept override { return ""; }
  const nv::PluginFieldCollection* getFieldNames() noexcept override { return field_names_.collection(); }

  nv::IPluginV3* createPlugin(const char* name, const nv::PluginFieldCollection* fields,
                              nv::TensorRTPhase) noexcept override {
    PluginV3* plugin = nullptr;
    attempt(name, [&] {
      const nv::PluginField* blob = stored_blob(fields);
      plugin = new PluginV3(blob ? Bridge::from_blob(spec_, name, blob->data, std::max(blob->length, 0))
                                 : Bridge::from_fields(spec_, name, fields));
    });
    return plugin;
  }

 private:
  static const nv::PluginField* stored_blob(const nv::PluginFieldCollection* fields) {
    const bool single = fields != nullptr && fields->nbFields == 1 && fields->fields[0].name != nullptr;
    return single && std::strcmp(fields->fields[0].name, kBlobField) == 0 ? fields->fields : nullptr;
  }

  const OperatorSpec& spec_;
  FieldNames field_names_;
};

}  // namespace

std::unique_ptr<Creator> make_v3_creator(const OperatorSpec& spec) { return std::make_unique<CreatorV3>(spec); }

}  // namespace trtconv::tensorrt
