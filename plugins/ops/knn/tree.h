#pragma once

#include "core/operator.h"

namespace trtconv {

constexpr int kMostTreeAxes = 3;

size_t knn_tree_bytes(const Tensor& positions);
void search_knn_tree(const Call& call, int k);

}  // namespace trtconv
