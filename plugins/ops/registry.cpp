#include "core/operator.h"

namespace trtconv {

// One line an operator. Each function is defined in the operator's folder.
#define TRTCONV_OPERATORS(X) X(deform_conv_spec)

#define TRTCONV_DECLARE(spec) OperatorSpec spec();
#define TRTCONV_CALL(spec) spec(),

TRTCONV_OPERATORS(TRTCONV_DECLARE)

const std::vector<OperatorSpec>& operator_specs() {
  // Never destroyed: a host may release its plugins after this library's destructors have run.
  static const auto* specs = new std::vector<OperatorSpec>{TRTCONV_OPERATORS(TRTCONV_CALL)};
  return *specs;
}

}  // namespace trtconv
