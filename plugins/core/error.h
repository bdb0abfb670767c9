// Errors are exceptions inside the library. `guarded` turns them into a status at each boundary.
#pragma once

#include <cuda_runtime_api.h>

#include <sstream>
#include <stdexcept>
#include <string>

// What the adapter libraries use of libtrtconv.so. Everything else is hidden.
#define TRTCONV_EXPORT __attribute__((visibility("default")))

namespace trtconv {

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::runtime_error(message.str());
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(parts...);
}

inline void check_cuda(cudaError_t status, const char* action) {
  if (status != cudaSuccess) fail("CUDA could not ", action, ": ", cudaGetErrorString(status));
}

// The message of the calling thread's latest failure.
TRTCONV_EXPORT const char* last_error() noexcept;
TRTCONV_EXPORT void set_last_error(const char* message) noexcept;

// Runs `body`. If it throws, keeps the message and returns false.
template <class Body>
bool guarded(Body&& body) noexcept {
  try {
    body();
    return true;
  } catch (const std::exception& error) {
    set_last_error(error.what());
    return false;
  }
}

}  // namespace trtconv
