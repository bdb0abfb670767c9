// TensorRT's plugin interface: from the SDK if the build has one for this adapter, else from our own declarations.
//
// TRTCONV_TENSORRT is the major version whose interface this adapter has. TRTCONV_RTX marks TensorRT-RTX, which has
// that of 11 in 1.7.
#pragma once

#if TRTCONV_TENSORRT_SDK
#include <NvInferRuntime.h>
#else
#include "tensorrt/declarations.h"
#endif

#define TRTCONV_PLUGIN_V2 (!TRTCONV_RTX)
#define TRTCONV_PLUGIN_V3 (TRTCONV_TENSORRT >= 10)

namespace trtconv::tensorrt {

namespace nv = nvinfer1;

#if TRTCONV_TENSORRT == 8
using Creator = nv::IPluginCreator;
static_assert(sizeof(nv::PluginTensorDesc) == 48 && offsetof(nv::PluginTensorDesc, type) == 36);
static_assert(sizeof(nv::DynamicPluginTensorDesc) == 120 && offsetof(nv::DynamicPluginTensorDesc, max) == 84);
#else
using Creator = nv::IPluginCreatorInterface;
static_assert(sizeof(nv::PluginTensorDesc) == 88 && offsetof(nv::PluginTensorDesc, type) == 72);
static_assert(sizeof(nv::DynamicPluginTensorDesc) == 304 && offsetof(nv::DynamicPluginTensorDesc, max) == 160);
#endif
static_assert(sizeof(nv::PluginField) == 24 && offsetof(nv::PluginField, length) == 20);
static_assert(sizeof(nv::DimsExprs) == 72 && sizeof(nv::IDimensionExpr) == 16 && sizeof(nv::IExprBuilder) == 16);

}  // namespace trtconv::tensorrt
