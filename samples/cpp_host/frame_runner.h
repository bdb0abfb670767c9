// Runs a point-cloud engine frame after frame with TensorRT's own API. Of trtconv it needs only the plugin library.
#pragma once

#include <NvInferRuntime.h>
#include <cuda_runtime_api.h>

#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

// This frame has no results. The runner is unharmed, and takes the next one.
struct FrameRefused : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class FrameRunner {
 public:
  // By name, the bytes of tensors in row-major order. An input's length gives the size of its dynamic axis.
  using Tensors = std::map<std::string, std::string_view>;

  // Allocates all its buffers, for the largest shapes of the engine's first optimization profile.
  FrameRunner(std::string_view plan, const std::string& plugin_library);

  std::vector<std::string> input_names() const;

  // The outputs, cut to their real rows and valid until the next call. Any exception but FrameRefused is final.
  Tensors run(const Tensors& inputs);

  // Whether the last frame was a launch of a CUDA graph, as each is that has the shapes of the one before.
  bool used_graph() const { return graph_ != nullptr; }

 private:
  template <auto release>
  struct Release {
    template <class Handle>
    void operator()(Handle* handle) const {
      release(handle);
    }
  };

  struct Buffer {
    std::unique_ptr<void, Release<cudaFree>> device;
    std::unique_ptr<void, Release<cudaFreeHost>> host;
    size_t capacity = 0;
    size_t size = 0;  // Bytes, at this frame's shapes.
  };

  void allocate(const std::string& name, Buffer& buffer);
  void set_shapes(const Tensors& inputs);
  void enqueue();
  void capture();
  void download(Buffer& buffer, size_t size);
  void check_overflows() const;
  size_t real_size(const std::string& name) const;
  int32_t number(const std::string& name) const;

  // They are destroyed from the last to the first, as TensorRT requires.
  std::unique_ptr<nvinfer1::IRuntime> runtime_;
  std::unique_ptr<nvinfer1::ICudaEngine> engine_;
  std::unique_ptr<CUstream_st, Release<cudaStreamDestroy>> stream_;
  std::map<std::string, Buffer> inputs_, outputs_;
  std::unique_ptr<nvinfer1::IExecutionContext> context_;
  std::unique_ptr<CUgraphExec_st, Release<cudaGraphExecDestroy>> graph_;
  bool shapes_have_run_ = false;
};
