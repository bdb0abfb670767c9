// A host that makes TensorRT's calls on a plugin, in TensorRT's order. The tests load it with ctypes.
//
// Where no TensorRT 10 or 11 can be loaded, it also offers the registry that an adapter library looks for.
#include <algorithm>
#include <cstring>
#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "capi/trtconv.h"
#include "core/error.h"
#include "tensorrt/interface.h"

namespace {

using namespace nvinfer1;
using trtconv::require;

// Dimensions that claim not to be constant where asked, so that the plugin's symbolic arithmetic is exercised.
class Expressions final : public IExprBuilder, apiv::VExprBuilder {
 public:
  Expressions() { mImpl = this; }

  const IDimensionExpr* make(int64_t value, bool fixed) { return &all_.emplace_back(value, fixed); }
  static int64_t value_of(const IDimensionExpr* expression) { return static_cast<const Number*>(expression)->value; }

 private:
  struct Number final : IDimensionExpr, apiv::VDimensionExpr {
    Number(int64_t value, bool fixed) : value(value), fixed(fixed) { mImpl = this; }
    bool isConstant() const override { return fixed; }
    DimValue getConstantValue() const override { return fixed ? value : INT64_MIN; }
    int64_t value;
    bool fixed;
  };

  const IDimensionExpr* constant(DimValue value) override { return make(value, true); }
  const IDimensionExpr* operation(DimensionOperation kind, const IDimensionExpr& a, const IDimensionExpr& b) override {
    const int64_t x = value_of(&a), y = value_of(&b);
    const bool fixed = a.isConstant() && b.isConstant();
    switch (kind) {
      case DimensionOperation::kSUM: return make(x + y, fixed);
      case DimensionOperation::kSUB: return make(x - y, fixed);
      case DimensionOperation::kPROD: return make(x * y, fixed);
      default: return make(x / y - (x % y < 0), fixed);
    }
  }

  std::deque<Number> all_;
};

// A layer's inputs and then its outputs, in TensorRT's terms.
struct Ports {
  Ports(const TrtconvTensor* tensors, int count, int outputs) : inputs(count - outputs), outputs(outputs) {
    for (int i = 0; i < count; ++i) {
      const TrtconvTensor& tensor = tensors[i];
      PluginTensorDesc description = {{tensor.rank, {}}};
      std::copy_n(tensor.shape, tensor.rank, description.dims.d);
      description.type = tensor.type == TRTCONV_BFLOAT16 ? DataType::kBF16
                         : tensor.type == TRTCONV_HALF   ? DataType::kHALF
                         : tensor.type == TRTCONV_INT32  ? DataType::kINT32
                                                         : DataType::kFLOAT;
      description.format = tensor.layout == TRTCONV_LINEAR ? TensorFormat::kLINEAR
                           : tensor.rank == 5              ? TensorFormat::kDHWC8
                                                           : TensorFormat::kHWC8;
      plain.push_back(description);
      dynamic.push_back({description, description.dims, description.dims, description.dims});
      types.push_back(description.type);
      data.push_back(tensor.data);
      shapes.push_back({tensor.rank, {}});
      for (int axis = 0; axis < tensor.rank; ++axis) {
        shapes.back().d[axis] = expressions.make(tensor.shape[axis], i != 0 || axis != 0);
      }
    }
  }

  void require_output(int index, DataType type, const DimsExprs& shape) const {
    const PluginTensorDesc& expected = plain[inputs + index];
    require(type == expected.type && shape.nbDims == expected.dims.nbDims, "an output has another type or rank");
    for (int axis = 0; axis < shape.nbDims; ++axis) {
      require(Expressions::value_of(shape.d[axis]) == expected.dims.d[axis], "an output has another shape");
    }
  }

  int inputs, outputs;
  Expressions expressions;
  std::vector<PluginTensorDesc> plain;
  std::vector<DynamicPluginTensorDesc> dynamic;
  std::vector<DataType> types;
  std::vector<DimsExprs> shapes;
  std::vector<void*> data;
};

class V3 {
 public:
  V3(IPluginCreatorInterface* creator, const PluginFieldCollection& fields, TensorRTPhase phase = TensorRTPhase::kBUILD)
      : plugin_(static_cast<IPluginCreatorV3One*>(creator)->createPlugin("layer", &fields, phase)) {
    require(plugin_ != nullptr, "the creator refused");
    plugin_.reset(phase == TensorRTPhase::kBUILD ? plugin_->clone() : runtime().attachToContext(nullptr));
  }
  static V3 restore(IPluginCreatorInterface* creator, const std::string& blob) {
    const PluginField field = {"blob", blob.data(), PluginFieldType::kINT8, static_cast<int32_t>(blob.size())};
    return {creator, {1, &field}, TensorRTPhase::kRUNTIME};
  }

  int outputs() { return builder().getNbOutputs(); }
  size_t build(Ports& p) {
    std::vector<DataType> types(p.outputs);
    std::vector<DimsExprs> shapes(p.outputs);
    require(!builder().getOutputDataTypes(types.data(), p.outputs, p.types.data(), p.inputs), "getOutputDataTypes");
    require(!builder().getOutputShapes(p.shapes.data(), p.inputs, nullptr, 0, shapes.data(), p.outputs, p.expressions),
            "getOutputShapes");
    for (int i = 0; i < p.outputs; ++i) p.require_output(i, types[i], shapes[i]);
    for (int i = 0; i < p.inputs + p.outputs; ++i) {
      require(builder().supportsFormatCombination(i, p.dynamic.data(), p.inputs, p.outputs), "format ", i,
              " is refused");
    }
    require(!builder().configurePlugin(p.dynamic.data(), p.inputs, &p.dynamic[p.inputs], p.outputs), "configurePlugin");
    return builder().getWorkspaceSize(p.dynamic.data(), p.inputs, &p.dynamic[p.inputs], p.outputs);
  }
  std::vector<int32_t> tactics() {
    std::vector<int32_t> all(builder().getNbTactics());
    require(!builder().getValidTactics(all.data(), static_cast<int32_t>(all.size())), "getValidTactics");
    return all;
  }
  std::string blob() {
    const PluginField& field = runtime().getFieldsToSerialize()->fields[0];
    return {static_cast<const char*>(field.data), static_cast<size_t>(field.length)};
  }
  void enqueue(Ports& p, int32_t tactic, void* workspace, cudaStream_t stream) {
    require(!runtime().setTactic(tactic), "setTactic");
    require(!runtime().onShapeChange(p.plain.data(), p.inputs, &p.plain[p.inputs], p.outputs), "onShapeChange");
    require(!runtime().enqueue(p.plain.data(), &p.plain[p.inputs], p.data.data(), &p.data[p.inputs], workspace, stream),
            "enqueue");
  }

 private:
  IPluginV3OneBuild& builder() {
    return *static_cast<IPluginV3OneBuild*>(plugin_->getCapabilityInterface(PluginCapabilityType::kBUILD));
  }
  IPluginV3OneRuntime& runtime() {
    return *static_cast<IPluginV3OneRuntime*>(plugin_->getCapabilityInterface(PluginCapabilityType::kRUNTIME));
  }

  std::unique_ptr<IPluginV3> plugin_;
};

class V2 {
 public:
  V2(IPluginCreatorInterface* creator, const PluginFieldCollection& fields)
      : V2(static_cast<IPluginCreator*>(creator)->createPlugin("layer", &fields)) {}
  static V2 restore(IPluginCreatorInterface* creator, const std::string& blob) {
    return V2(static_cast<IPluginCreator*>(creator)->deserializePlugin("layer", blob.data(), blob.size()));
  }
  V2(const V2&) = delete;
  ~V2() { plugin_->destroy(); }

  int outputs() { return plugin_->getNbOutputs(); }
  size_t build(Ports& p) {
    for (int i = 0; i < p.outputs; ++i) {
      p.require_output(i, plugin_->getOutputDataType(i, p.types.data(), p.inputs),
                       plugin_->getOutputDimensions(i, p.shapes.data(), p.inputs, p.expressions));
    }
    for (int i = 0; i < p.inputs + p.outputs; ++i) {
      require(plugin_->supportsFormatCombination(i, p.plain.data(), p.inputs, p.outputs), "format ", i, " is refused");
    }
    plugin_->configurePlugin(p.dynamic.data(), p.inputs, &p.dynamic[p.inputs], p.outputs);
    return plugin_->getWorkspaceSize(p.plain.data(), p.inputs, &p.plain[p.inputs], p.outputs);
  }
  std::vector<int32_t> tactics() { return {}; }
  std::string blob() {
    std::string bytes(plugin_->getSerializationSize(), '\0');
    plugin_->serialize(bytes.data());
    return bytes;
  }
  void enqueue(Ports& p, int32_t, void* workspace, cudaStream_t stream) {
    require(!plugin_->initialize(), "initialize");
    require(!plugin_->enqueue(p.plain.data(), &p.plain[p.inputs], p.data.data(), &p.data[p.inputs], workspace, stream),
            "enqueue");
    plugin_->terminate();
  }

 private:
  explicit V2(IPluginV2* made) {
    require(made != nullptr, "the creator refused");
    plugin_ = static_cast<IPluginV2DynamicExt*>(made->clone());
    made->destroy();
  }

  IPluginV2DynamicExt* plugin_;
};

bool is_v3(IPluginCreatorInterface* creator) {
  return std::strcmp(creator->getInterfaceInfo().kind, "PLUGIN CREATOR_V3ONE") == 0;
}

class Registry final : public IPluginRegistry {
#if TRTCONV_TENSORRT < 11
  bool registerCreator(IPluginCreator&, const char*) override { return false; }
  void getPluginCreatorList() override {}
  IPluginCreator* getPluginCreator(const char*, const char*, const char*) override { return nullptr; }
  bool deregisterCreator(const IPluginCreator&) override { return false; }
#endif
  void setErrorRecorder() override {}
  void getErrorRecorder() override {}
  void isParentSearchEnabled() override {}
  void setParentSearchEnabled() override {}
  void* loadLibrary(const char*) override { return nullptr; }
  void deregisterLibrary(void*) override {}
  bool deregisterCreator(const IPluginCreatorInterface&) override { return false; }
  IPluginCreatorInterface* const* getAllCreators(int32_t* count) const override {
    *count = static_cast<int32_t>(creators_.size());
    return creators_.data();
  }
  bool registerCreator(IPluginCreatorInterface& creator, const char*) override {
    creators_.push_back(&creator);
    return true;
  }
  IPluginCreatorInterface* getCreator(const char* name, const char* version, const char*) override {
    const auto is_wanted = [&](auto* creator) {
      return !std::strcmp(creator->getPluginName(), name) && !std::strcmp(creator->getPluginVersion(), version);
    };
    for (IPluginCreatorInterface* creator : creators_) {
      if (is_v3(creator) ? is_wanted(static_cast<IPluginCreatorV3One*>(creator))
                         : is_wanted(static_cast<IPluginCreator*>(creator)))
        return creator;
    }
    return nullptr;
  }

  std::vector<IPluginCreatorInterface*> creators_;
};

struct Result {
  int64_t workspace_bytes;
  int32_t blob_bytes, tactic_count;
  int32_t tactics[64];
  char blob[4096];
};

template <class Plugin>
void keep_blob(Plugin& plugin, Result* result) {
  const std::string blob = plugin.blob();
  result->blob_bytes = static_cast<int32_t>(blob.copy(result->blob, sizeof result->blob));
}

template <class Body>
const char* outcome(Body&& body) {
  return trtconv::guarded(body) ? nullptr : trtconv::last_error();
}

}  // namespace

// A function that returns text returns null on success.
extern "C" {

TRTCONV_API int32_t getInferLibVersion() { return kDeclaredVersion; }
TRTCONV_API IPluginRegistry* getPluginRegistry() {
  static Registry registry;
  return &registry;
}

TRTCONV_API void* host_load_library(IPluginRegistry* registry, const char* path) { return registry->loadLibrary(path); }
TRTCONV_API void* host_find_creator(IPluginRegistry* registry, const char* name, const char* version) {
  return registry->getCreator(name, version, "");
}

// What a builder does. The outputs in `tensors` are what the plugin must describe.
TRTCONV_API const char* host_build(IPluginCreatorInterface* creator, const TrtconvAttribute* attributes,
                                   int attribute_count, const TrtconvTensor* tensors, int tensor_count,
                                   Result* result) {
  constexpr PluginFieldType kKinds[] = {PluginFieldType::kINT32, PluginFieldType::kFLOAT32, PluginFieldType::kCHAR};
  std::vector<PluginField> fields;
  for (int i = 0; i < attribute_count; ++i)
    fields.push_back({attributes[i].name, attributes[i].data, kKinds[attributes[i].kind], attributes[i].count});
  const PluginFieldCollection collection = {attribute_count, fields.data()};
  const auto build = [&](auto&& plugin) {
    Ports ports(tensors, tensor_count, plugin.outputs());
    result->workspace_bytes = static_cast<int64_t>(plugin.build(ports));
    for (int32_t tactic : plugin.tactics()) result->tactics[result->tactic_count++] = tactic;
    keep_blob(plugin, result);
  };
  return outcome([&] { is_v3(creator) ? build(V3(creator, collection)) : build(V2(creator, collection)); });
}

// What a runtime does. It stores the plugin again, and runs it if there are tensors.
TRTCONV_API const char* host_run(IPluginCreatorInterface* creator, const char* blob, int blob_bytes,
                                 const TrtconvTensor* tensors, int tensor_count, int32_t tactic, void* workspace,
                                 cudaStream_t stream, Result* result) {
  const auto run = [&](auto&& plugin) {
    keep_blob(plugin, result);
    if (tensor_count == 0) return;
    Ports ports(tensors, tensor_count, plugin.outputs());
    plugin.enqueue(ports, tactic, workspace, stream);
  };
  const std::string bytes(blob, blob_bytes);
  return outcome([&] { is_v3(creator) ? run(V3::restore(creator, bytes)) : run(V2::restore(creator, bytes)); });
}
}
