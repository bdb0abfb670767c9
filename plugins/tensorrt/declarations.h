// The binary interface between TensorRT and a plugin, for builds without the SDK, whose headers no wheel carries.
//
// Only the order of the virtual functions, the layouts and the enum values matter. Do not reorder anything. A class
// that TensorRT implements ends after the last function that we call.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

struct cudnnContext;
struct cublasContext;

namespace nvinfer1 {

#if TRTCONV_TENSORRT == 8
using DimValue = int32_t;
constexpr int32_t kDeclaredVersion = 8500;
#else
using DimValue = int64_t;
constexpr int32_t kDeclaredVersion = TRTCONV_TENSORRT * 10000;
#endif

enum class DataType : int32_t { kFLOAT = 0, kHALF = 1, kINT32 = 3, kBF16 = 7 };
enum class TensorFormat : int32_t { kLINEAR = 0, kHWC8 = 2, kDHWC8 = 6 };
enum class DimensionOperation : int32_t { kSUM = 0, kPROD = 1, kSUB = 4, kFLOOR_DIV = 7 };
enum class PluginFieldType : int32_t { kFLOAT32 = 1, kINT8 = 3, kINT32 = 5, kCHAR = 6, kUNKNOWN = 8, kINT64 = 10 };

struct Dims {
  int32_t nbDims;
  DimValue d[8];
};

struct PluginTensorDesc {
  Dims dims;
  DataType type;
  TensorFormat format;
  float scale;
};

struct DynamicPluginTensorDesc {
  PluginTensorDesc desc;
  Dims min, max;
#if TRTCONV_TENSORRT >= 10
  Dims opt;
#endif
};

struct PluginField {
  const char* name;
  const void* data;
  PluginFieldType type;
  int32_t length;
};

struct PluginFieldCollection {
  int32_t nbFields;
  const PluginField* fields;
};

// Symbolic dimensions.

class IDimensionExpr;

namespace apiv {
struct VDimensionExpr {
  virtual ~VDimensionExpr() = default;
  virtual bool isConstant() const = 0;
  virtual DimValue getConstantValue() const = 0;
};

struct VExprBuilder {
  virtual ~VExprBuilder() = default;
  virtual const IDimensionExpr* constant(DimValue) = 0;
  virtual const IDimensionExpr* operation(DimensionOperation, const IDimensionExpr&, const IDimensionExpr&) = 0;
};
}  // namespace apiv

class IDimensionExpr {
 public:
  bool isConstant() const { return mImpl->isConstant(); }
  DimValue getConstantValue() const { return mImpl->getConstantValue(); }

 protected:
  virtual ~IDimensionExpr() = default;
  apiv::VDimensionExpr* mImpl;
};

class IExprBuilder {
 public:
  const IDimensionExpr* constant(DimValue value) { return mImpl->constant(value); }
  const IDimensionExpr* operation(DimensionOperation kind, const IDimensionExpr& a, const IDimensionExpr& b) {
    return mImpl->operation(kind, a, b);
  }

 protected:
  virtual ~IExprBuilder() = default;
  apiv::VExprBuilder* mImpl;
};

struct DimsExprs {
  int32_t nbDims;
  const IDimensionExpr* d[8];
};

// Versioned interfaces, and logging.

#if TRTCONV_TENSORRT >= 10
struct InterfaceInfo {
  const char* kind;
  int32_t major, minor;
};

struct IVersionedInterface {
  virtual int32_t getAPILanguage() const { return 0; }
  virtual InterfaceInfo getInterfaceInfo() const = 0;
  virtual ~IVersionedInterface() = default;
};

struct IPluginCreatorInterface : IVersionedInterface {};
#endif

#if TRTCONV_TENSORRT >= 11
using LoggingBase = IVersionedInterface;
#else
struct LoggingBase {};
#endif

struct ILogger : LoggingBase {
  enum class Severity : int32_t { kERROR = 1 };
  virtual void log(Severity, const char*) = 0;
};

struct ILoggerFinder : LoggingBase {
  virtual ILogger* findLogger() = 0;
};

// IPluginV2DynamicExt. The functions with bodies belong to its static-shape ancestors, and are never called.

class IGpuAllocator;

struct IPluginV2 {
  virtual int32_t getTensorRTVersion() const { return 3 << 24 | kDeclaredVersion; }  // 3 means IPluginV2DynamicExt.
  virtual const char* getPluginType() const = 0;
  virtual const char* getPluginVersion() const = 0;
  virtual int32_t getNbOutputs() const = 0;
  virtual Dims getStaticOutputDimensions(int32_t, const Dims*, int32_t) { return {-1, {}}; }
  virtual bool supportsFormat(DataType, TensorFormat) const { return false; }
  virtual void configureWithFormat() {}
  virtual int32_t initialize() = 0;
  virtual void terminate() = 0;
  virtual size_t getStaticWorkspaceSize(int32_t) const { return 0; }
  virtual int32_t enqueueStatic() { return 1; }
  virtual size_t getSerializationSize() const = 0;
  virtual void serialize(void*) const = 0;
  virtual void destroy() = 0;
  virtual IPluginV2* clone() const = 0;
  virtual void setPluginNamespace(const char*) = 0;
  virtual const char* getPluginNamespace() const = 0;
  virtual ~IPluginV2() = default;
};

struct IPluginV2Ext : IPluginV2 {
  virtual DataType getOutputDataType(int32_t, const DataType*, int32_t) const = 0;
#if TRTCONV_TENSORRT < 11
  virtual bool isOutputBroadcastAcrossBatch(int32_t, const bool*, int32_t) const { return false; }
  virtual bool canBroadcastInputAcrossBatch(int32_t) const { return true; }
#endif
  virtual void configureStatic() {}
  virtual void attachToContext(cudnnContext*, cublasContext*, IGpuAllocator*) {}
  virtual void detachFromContext() {}
};

struct IPluginV2DynamicExt : IPluginV2Ext {
  virtual DimsExprs getOutputDimensions(int32_t, const DimsExprs*, int32_t, IExprBuilder&) = 0;
  virtual bool supportsFormatCombination(int32_t, const PluginTensorDesc*, int32_t, int32_t) = 0;
  virtual void configurePlugin(const DynamicPluginTensorDesc*, int32_t, const DynamicPluginTensorDesc*, int32_t) = 0;
  virtual size_t getWorkspaceSize(const PluginTensorDesc*, int32_t, const PluginTensorDesc*, int32_t) const = 0;
  virtual int32_t enqueue(const PluginTensorDesc*, const PluginTensorDesc*, const void* const*, void* const*, void*,
                          cudaStream_t) = 0;
};

#if TRTCONV_TENSORRT == 8
struct IPluginCreator {
  virtual int32_t getTensorRTVersion() const { return kDeclaredVersion; }
#else
struct IPluginCreator : IPluginCreatorInterface {
  InterfaceInfo getInterfaceInfo() const override { return {"PLUGIN CREATOR_V1", 1, 0}; }
#endif
  virtual const char* getPluginName() const = 0;
  virtual const char* getPluginVersion() const = 0;
  virtual const PluginFieldCollection* getFieldNames() = 0;
  virtual IPluginV2* createPlugin(const char*, const PluginFieldCollection*) = 0;
  virtual IPluginV2* deserializePlugin(const char*, const void*, size_t) = 0;
  virtual void setPluginNamespace(const char*) = 0;
  virtual const char* getPluginNamespace() const = 0;
  virtual ~IPluginCreator() = default;
};

// IPluginV3.

#if TRTCONV_TENSORRT >= 10
enum class PluginCapabilityType : int32_t { kCORE = 0, kBUILD = 1, kRUNTIME = 2 };
enum class TensorRTPhase : int32_t { kBUILD = 0, kRUNTIME = 1 };

class IPluginResourceContext;

struct IPluginCapability : IVersionedInterface {};

struct IPluginV3 : IVersionedInterface {
  InterfaceInfo getInterfaceInfo() const override { return {"PLUGIN", 1, 0}; }
  virtual IPluginCapability* getCapabilityInterface(PluginCapabilityType) = 0;
  virtual IPluginV3* clone() = 0;
};

struct IPluginV3OneCore : IPluginCapability {
  InterfaceInfo getInterfaceInfo() const override { return {"PLUGIN_V3ONE_CORE", 1, 0}; }
  virtual const char* getPluginName() const = 0;
  virtual const char* getPluginVersion() const = 0;
  virtual const char* getPluginNamespace() const = 0;
};

struct IPluginV3OneBuild : IPluginCapability {
  InterfaceInfo getInterfaceInfo() const override { return {"PLUGIN_V3ONE_BUILD", 1, 0}; }
  virtual int32_t configurePlugin(const DynamicPluginTensorDesc*, int32_t, const DynamicPluginTensorDesc*, int32_t) = 0;
  virtual int32_t getOutputDataTypes(DataType*, int32_t, const DataType*, int32_t) const = 0;
  virtual int32_t getOutputShapes(const DimsExprs*, int32_t, const DimsExprs*, int32_t, DimsExprs*, int32_t,
                                  IExprBuilder&) = 0;
  virtual bool supportsFormatCombination(int32_t, const DynamicPluginTensorDesc*, int32_t, int32_t) = 0;
  virtual int32_t getNbOutputs() const = 0;
  virtual size_t getWorkspaceSize(const DynamicPluginTensorDesc*, int32_t, const DynamicPluginTensorDesc*,
                                  int32_t) const = 0;
  virtual int32_t getValidTactics(int32_t*, int32_t) { return 0; }
  virtual int32_t getNbTactics() { return 0; }
  virtual const char* getTimingCacheID() { return nullptr; }
  virtual int32_t getFormatCombinationLimit() { return 100; }
  virtual const char* getMetadataString() { return nullptr; }
};

struct IPluginV3OneRuntime : IPluginCapability {
  InterfaceInfo getInterfaceInfo() const override { return {"PLUGIN_V3ONE_RUNTIME", 1, 0}; }
  virtual int32_t setTactic(int32_t) { return 0; }
  virtual int32_t onShapeChange(const PluginTensorDesc*, int32_t, const PluginTensorDesc*, int32_t) = 0;
  virtual int32_t enqueue(const PluginTensorDesc*, const PluginTensorDesc*, const void* const*, void* const*, void*,
                          cudaStream_t) = 0;
  virtual IPluginV3* attachToContext(IPluginResourceContext*) = 0;
  virtual const PluginFieldCollection* getFieldsToSerialize() = 0;
};

struct IPluginCreatorV3One : IPluginCreatorInterface {
  InterfaceInfo getInterfaceInfo() const override { return {"PLUGIN CREATOR_V3ONE", 1, 0}; }
  virtual IPluginV3* createPlugin(const char*, const PluginFieldCollection*, TensorRTPhase) = 0;
  virtual const PluginFieldCollection* getFieldNames() = 0;
  virtual const char* getPluginName() const = 0;
  virtual const char* getPluginVersion() const = 0;
  virtual const char* getPluginNamespace() const = 0;
};
#endif

// The registry. Functions that we never call stand without their arguments.

struct IPluginRegistry {
#if TRTCONV_TENSORRT < 11
  virtual bool registerCreator(IPluginCreator&, const char*) = 0;
  virtual void getPluginCreatorList() = 0;
  virtual IPluginCreator* getPluginCreator(const char*, const char*, const char*) = 0;
#endif
  virtual ~IPluginRegistry() = default;
  virtual void setErrorRecorder() = 0;
  virtual void getErrorRecorder() = 0;
#if TRTCONV_TENSORRT < 11
  virtual bool deregisterCreator(const IPluginCreator&) = 0;
#endif
#if TRTCONV_TENSORRT >= 10
  virtual void isParentSearchEnabled() = 0;
  virtual void setParentSearchEnabled() = 0;
  virtual void* loadLibrary(const char*) = 0;
  virtual void deregisterLibrary(void*) = 0;
  virtual bool registerCreator(IPluginCreatorInterface&, const char*) = 0;
  virtual IPluginCreatorInterface* const* getAllCreators(int32_t*) const = 0;
  virtual IPluginCreatorInterface* getCreator(const char*, const char*, const char*) = 0;
  virtual bool deregisterCreator(const IPluginCreatorInterface&) = 0;
#endif
};

}  // namespace nvinfer1
