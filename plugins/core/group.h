// A group's attributes: `operator`, the number of its `members`, and each of theirs. The members share a text, and have
// equal parts of a list of numbers. Their versions are `member_version`.
#pragma once

#include "core/operator.h"

namespace trtconv {

std::vector<Attributes> member_attributes(const Attributes& group);

}  // namespace trtconv
