// The bytes that stand for a layer inside an engine. docs/formats.md gives the layout.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "core/layer.h"

namespace trtconv {

TRTCONV_EXPORT std::string serialize(const Layer& layer);

// Throws unless `blob` is whole, of a known version, and made by the operator named.
TRTCONV_EXPORT std::shared_ptr<const Layer> deserialize(std::string_view operator_name, std::string_view blob);

}  // namespace trtconv
