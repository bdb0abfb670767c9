// A convolution's workspace: a channels-last copy of a linear input, then room for the sums of a split over K.
#pragma once

#include "core/operator.h"

namespace trtconv {

struct Scratch {
  void* data;
  size_t bytes;
};

struct StagedInput {
  Tensor input;  // Channels-last.
  Scratch rest;
};

// At most the input plus the output, or 16 MiB if that is more, unless padding the input's channels takes more.
size_t convolution_workspace_bytes(const Tensor& input, const Tensor& output);

// Transposes `input` into the workspace unless it is channels-last already.
StagedInput stage_input(const Tensor& input, const Call& call);

}  // namespace trtconv
