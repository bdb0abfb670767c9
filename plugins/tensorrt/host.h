// The TensorRT that this adapter was loaded beside.
#pragma once

#include "tensorrt/interface.h"

#if TRTCONV_TENSORRT == 8 && TRTCONV_TENSORRT_SDK
namespace nvinfer1 {
class ILoggerFinder;  // Not in the headers of 8.5.
}
#endif

namespace trtconv::tensorrt {

// Throws, with both names, unless the process has the TensorRT that this adapter was built for.
nv::IPluginRegistry& host_registry();

void use_logger_finder(nv::ILoggerFinder* finder) noexcept;

// Sends an error to the host's logger, or to standard error if it has none.
void log_error(const char* message) noexcept;

}  // namespace trtconv::tensorrt
