#include "core/attributes.h"

#include <algorithm>

namespace trtconv {

template <class T>
const T& Attributes::get(const std::string& name, const char* kind) const {
  const auto found = values_.find(name);
  require(found != values_.end(), "the attribute '", name, "' is missing");
  const T* value = std::get_if<T>(&found->second);
  require(value != nullptr, "the attribute '", name, "' must hold ", kind);
  return *value;
}

const Attributes::Ints& Attributes::integers(const std::string& name, int32_t smallest, int32_t largest) const {
  const Ints& values = get<Ints>(name, "integers");
  for (int32_t value : values) {
    require(smallest <= value && value <= largest, "the attribute '", name, "' holds ", value, ", outside ", smallest,
            " to ", largest);
  }
  return values;
}

int32_t Attributes::integer(const std::string& name, int32_t smallest, int32_t largest) const {
  const Ints& values = integers(name, smallest, largest);
  require(values.size() == 1, "the attribute '", name, "' must hold one integer");
  return values[0];
}

const Attributes::Floats& Attributes::reals(const std::string& name) const { return get<Floats>(name, "floats"); }

float Attributes::real(const std::string& name) const {
  const Floats& values = get<Floats>(name, "a float");
  require(values.size() == 1, "the attribute '", name, "' must hold one float");
  return values[0];
}

const std::string& Attributes::text(const std::string& name) const { return get<std::string>(name, "text"); }

int Attributes::choice(const std::string& name, std::initializer_list<std::string_view> options) const {
  const std::string& value = text(name);
  const auto found = std::find(options.begin(), options.end(), value);
  require(found != options.end(), "the attribute '", name, "' has the unknown value '", value, "'");
  return static_cast<int>(found - options.begin());
}

}  // namespace trtconv
