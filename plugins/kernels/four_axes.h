// SparseMap and SparseSites with a fourth axis, on top of their kernels for three.
#pragma once

#include "core/operator.h"

namespace trtconv {

using MakeOperator = std::unique_ptr<Operator> (*)(const Attributes&);

// `make` makes the operator for two or three axes.
std::unique_ptr<Operator> map_of_any_rank(const Attributes& attributes, MakeOperator make);
std::unique_ptr<Operator> sites_of_any_rank(const Attributes& attributes, MakeOperator make);

}  // namespace trtconv
