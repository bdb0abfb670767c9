// Moves an image one pixel to the left with a deformable convolution, through the C interface and without TensorRT.
#include <cuda_runtime.h>
#include <trtconv.h>

#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <vector>

namespace {

constexpr int kChannels = 8, kHeight = 4, kWidth = 4, kPixels = kHeight * kWidth;

void check(int status) {
  if (status != 0) std::fprintf(stderr, "trtconv: %s\n", trtconv_last_error()), std::exit(1);
}

void check(cudaError_t status) {
  if (status != cudaSuccess) std::fprintf(stderr, "CUDA: %s\n", cudaGetErrorString(status)), std::exit(1);
}

void* upload(const std::vector<float>& values) {
  void* data = nullptr;
  check(cudaMalloc(&data, values.size() * sizeof(float)));
  check(cudaMemcpy(data, values.data(), values.size() * sizeof(float), cudaMemcpyHostToDevice));
  return data;
}

// These are the attributes that `trtconv convert --precision fp32` gives the node.
TrtconvLayer* make_layer() {
  const int32_t zeros[4] = {}, ones[2] = {1, 1}, channels = kChannels;
  const int32_t present[3] = {TRTCONV_FLOAT, TRTCONV_FLOAT, TRTCONV_FLOAT};  // The input, the offsets and the weight.
  const float zero = 0, one = 1;
  const TrtconvAttribute attributes[] = {
      {"version", TRTCONV_INTS, 1, ones},        {"arithmetic", TRTCONV_TEXT, 4, "fp32"},
      {"input_types", TRTCONV_INTS, 3, present}, {"input_channels", TRTCONV_INTS, 1, &channels},
      {"strides", TRTCONV_INTS, 2, ones},        {"pads", TRTCONV_INTS, 4, zeros},
      {"dilations", TRTCONV_INTS, 2, ones},      {"group", TRTCONV_INTS, 1, ones},
      {"offset_group", TRTCONV_INTS, 1, ones},   {"joint_mask", TRTCONV_INTS, 1, zeros},
      {"mask_sigmoid", TRTCONV_INTS, 1, zeros},  {"mask_gain", TRTCONV_FLOATS, 1, &one},
      {"activation", TRTCONV_TEXT, 4, "none"},   {"alpha", TRTCONV_FLOATS, 1, &zero}};
  TrtconvLayer* layer = nullptr;
  check(trtconv_create("TrtconvDeformConv", attributes, std::size(attributes), &layer));
  return layer;
}

}  // namespace

int main() {
  TrtconvLayer* layer = make_layer();
  // A weight is [output channels, kernel height, kernel width, input channels padded to a multiple of 8].
  TrtconvTensor tensors[4] = {{nullptr, TRTCONV_FLOAT, TRTCONV_LINEAR, 4, {1, kChannels, kHeight, kWidth}},
                              {nullptr, TRTCONV_FLOAT, TRTCONV_LINEAR, 4, {1, 2, kHeight, kWidth}},
                              {nullptr, TRTCONV_FLOAT, TRTCONV_LINEAR, 4, {kChannels, 1, 1, kChannels}}};
  TrtconvTensor& output = tensors[3];
  size_t workspace_bytes = 0;
  check(trtconv_describe_outputs(layer, tensors, 4));
  check(trtconv_workspace_bytes(layer, tensors, 4, &workspace_bytes));
  std::printf("The output is %ldx%ldx%ldx%ld.\n", output.shape[0], output.shape[1], output.shape[2], output.shape[3]);
  if (int gpus = 0; cudaGetDeviceCount(&gpus) != cudaSuccess || gpus == 0) {
    std::puts("There is no GPU to compute it on.");
    return 0;
  }

  std::vector<float> image(kChannels * kPixels), offsets(kPixels, 0), identity(kChannels * kChannels);
  std::iota(image.begin(), image.end(), 0);
  offsets.resize(2 * kPixels, 1);  // dy is 0, and dx is 1.
  for (int channel = 0; channel < kChannels; ++channel) identity[channel * (kChannels + 1)] = 1;
  tensors[0].data = upload(image), tensors[1].data = upload(offsets), tensors[2].data = upload(identity);
  void* workspace = nullptr;
  check(cudaMalloc(&workspace, workspace_bytes));
  check(cudaMalloc(&output.data, image.size() * sizeof(float)));

  check(trtconv_launch(layer, tensors, 4, workspace, /*stream=*/nullptr, /*tactic=*/nullptr));
  check(cudaMemcpy(image.data(), output.data, image.size() * sizeof(float), cudaMemcpyDeviceToHost));
  std::printf("Its first row is %g %g %g %g.\n", image[0], image[1], image[2], image[3]);
  trtconv_destroy(layer);
}
