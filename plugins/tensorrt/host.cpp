#include "tensorrt/host.h"

#include <dlfcn.h>
#include <link.h>

#include <atomic>
#include <cstdio>
#include <string_view>
#include <vector>

#include "core/error.h"

namespace trtconv::tensorrt {
namespace {

constexpr int kWantedMajor = TRTCONV_RTX ? 1 : TRTCONV_TENSORRT;
constexpr int kOldestRtx = 10700;  // Earlier ones may order the registry's functions as TensorRT 10 does.

std::atomic<void*> host_library{nullptr};
std::atomic<nv::ILoggerFinder*> logger_finder{nullptr};

template <class Result>
Result call(void* library, const char* symbol) {
  const auto function = reinterpret_cast<Result (*)()>(dlsym(library, symbol));
  return function ? function() : Result{};
}

std::string product(bool rtx, int major) { return (rtx ? "TensorRT-RTX " : "TensorRT ") + std::to_string(major); }

// Python wheels load TensorRT privately, so its symbols are found through its file and not through the linker.
std::vector<std::string> loaded_tensorrt_files() {
  std::vector<std::string> files;
  const auto collect = [](dl_phdr_info* info, size_t, void* out) {
    const std::string_view path = info->dlpi_name;
    const std::string_view name = path.substr(path.rfind('/') + 1);
    for (std::string_view prefix : {"libnvinfer.so", "libnvinfer_lean.so", "libtensorrt_rtx.so"}) {
      if (name.substr(0, prefix.size()) == prefix) static_cast<std::vector<std::string>*>(out)->emplace_back(path);
    }
    return 0;
  };
  dl_iterate_phdr(collect, &files);
  return files;
}

void* find_host() {
  std::vector<std::string> files = loaded_tensorrt_files();
  // With LD_PRELOAD, or in a statically linked program, TensorRT has no file in the process yet.
  if (files.empty())
    files = {"", (TRTCONV_RTX ? "libtensorrt_rtx.so." : "libnvinfer.so.") + std::to_string(kWantedMajor)};

  std::string found = "no TensorRT. Load TensorRT first";
  for (const std::string& file : files) {
    void* library = dlopen(file.empty() ? nullptr : file.c_str(), RTLD_LAZY);
    const int version = library ? call<int32_t>(library, "getInferLibVersion") : 0;
    if (version == 0) continue;
    const int major = version < 10000 ? version / 1000 : version / 10000;
    const bool rtx = major < 5;  // TensorRT-RTX counts from 1 again.
    require(!rtx || version >= kOldestRtx, "trtconv needs TensorRT-RTX 1.7 or later");
    if (major == kWantedMajor) return library;
    found = product(rtx, major) + ". Load libtrtconv_" + (rtx ? "rtx" : "trt" + std::to_string(major)) + ".so instead";
  }
  fail("this trtconv library is for ", product(TRTCONV_RTX, kWantedMajor), ", but the process has ", found);
}

nv::ILogger* find_logger() {
#if TRTCONV_TENSORRT >= 10 || !TRTCONV_TENSORRT_SDK || NV_TENSORRT_MINOR >= 6
  if (nv::ILoggerFinder* finder = logger_finder) {
    if (nv::ILogger* logger = finder->findLogger()) return logger;
  }
#endif
  return host_library ? call<nv::ILogger*>(host_library, "getLogger") : nullptr;
}

}  // namespace

nv::IPluginRegistry& host_registry() {
  if (!host_library) host_library = find_host();
  auto* registry = call<nv::IPluginRegistry*>(host_library, "getPluginRegistry");
  require(registry != nullptr, "TensorRT has no plugin registry");
  return *registry;
}

void use_logger_finder(nv::ILoggerFinder* finder) noexcept { logger_finder = finder; }

void log_error(const char* message) noexcept {
  // Another version's logger has another layout, so it is only used once the host is known to be ours.
  if (nv::ILogger* logger = host_library ? find_logger() : nullptr) {
    logger->log(nv::ILogger::Severity::kERROR, message);
  } else {
    std::fprintf(stderr, "%s\n", message);
  }
}

}  // namespace trtconv::tensorrt
