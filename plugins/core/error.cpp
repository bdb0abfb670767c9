#include "core/error.h"

#include <cstdio>

namespace trtconv {
namespace {
thread_local char message_buffer[1024];
}

const char* last_error() noexcept { return message_buffer; }

void set_last_error(const char* message) noexcept {
  std::snprintf(message_buffer, sizeof message_buffer, "%s", message);
}

}  // namespace trtconv
