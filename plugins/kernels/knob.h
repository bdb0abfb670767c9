#pragma once
#include <cstdlib>
inline int knob(const char* name, int usual) {
  const char* value = std::getenv(name);
  return value && *value ? std::atoi(value) : usual;
}
