// The ways into an adapter library: a plain dlopen, IPluginRegistry::loadLibrary, or both.
#include <mutex>

#include "capi/trtconv.h"
#include "tensorrt/bridge.h"
#include "tensorrt/host.h"

namespace trtconv::tensorrt {
namespace {

// Never destroyed: the registry keeps the pointers until the process ends.
const std::vector<Creator*>& creators() {
  static const auto* all = [] {
    auto* list = new std::vector<Creator*>;
    const auto add = [&](const OperatorSpec& spec) {
#if TRTCONV_PLUGIN_V3
      list->push_back(make_v3_creator(spec).release());
#endif
#if TRTCONV_PLUGIN_V2
      list->push_back(make_v2_creator(spec).release());
#endif
    };
    for (const OperatorSpec& spec : operator_specs()) add(spec);
    add(group_spec());
    return list;
  }();
  return *all;
}

bool is_registered(nv::IPluginRegistry& registry) {
  const char* name = operator_specs().front().name;
#if TRTCONV_TENSORRT == 8
  return registry.getPluginCreator(name, kDefaultPluginVersion, "") != nullptr;
#else
  return registry.getCreator(name, kDefaultPluginVersion, "") != nullptr;
#endif
}

std::mutex registration_mutex;
bool self_registered = false;
bool handed_over = false;

void register_creators() {
  const std::lock_guard lock(registration_mutex);
  nv::IPluginRegistry& registry = host_registry();
  if (self_registered || (handed_over && is_registered(registry))) return;
  for (Creator* creator : creators()) {
    require(registry.registerCreator(*creator, ""), "TensorRT refused trtconv's plugins. Is another copy loaded?");
  }
  self_registered = true;
}

// loadLibrary registers the creators itself, and fails on those that its own dlopen has just registered.
Creator* const* hand_over_creators(int32_t& count) noexcept {
  count = 0;
  const bool done = guarded([&] {
    const std::lock_guard lock(registration_mutex);
    nv::IPluginRegistry& registry = host_registry();
    if (self_registered) {
      for (Creator* creator : creators()) registry.deregisterCreator(*creator);
    }
    self_registered = false;
    handed_over = true;
    count = static_cast<int32_t>(creators().size());
  });
  return done ? creators().data() : nullptr;
}

const bool registered_on_load = [] {
  const bool registered = guarded(register_creators);
  if (!registered) log_error(last_error());
  return registered;
}();

}  // namespace
}  // namespace trtconv::tensorrt

extern "C" {

const char* trtconv_register_plugins() {
  return trtconv::guarded(trtconv::tensorrt::register_creators) ? nullptr : trtconv::last_error();
}

TRTCONV_EXPORT void setLoggerFinder(nvinfer1::ILoggerFinder* finder) noexcept {
  trtconv::tensorrt::use_logger_finder(finder);
}

#if TRTCONV_TENSORRT == 8
TRTCONV_EXPORT trtconv::tensorrt::Creator* const* getPluginCreators(int32_t& count) noexcept {
#else
TRTCONV_EXPORT trtconv::tensorrt::Creator* const* getCreators(int32_t& count) noexcept {
#endif
  return trtconv::tensorrt::hand_over_creators(count);
}
}
