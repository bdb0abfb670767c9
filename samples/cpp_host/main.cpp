// run_frames model.engine libtrtconv_trt10.so FRAME...
//
// Each FRAME is a folder with the raw bytes of each input in NAME.bin. The outputs' real rows go to FRAME/out/NAME.bin.
// The status is 0 if every frame ran, 1 if some were refused, and 2 on any other failure.
#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <iterator>

#include "frame_runner.h"

namespace fs = std::filesystem;

namespace {

fs::path file_of(const fs::path& folder, std::string name) {
  std::replace(name.begin(), name.end(), '/', '_');
  return folder / (name + ".bin");
}

std::string read(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot read " + path.string());
  return {std::istreambuf_iterator<char>(file), {}};
}

void write(const fs::path& path, std::string_view bytes) {
  std::ofstream file(path, std::ios::binary);
  if (!(file << bytes << std::flush)) throw std::runtime_error("cannot write " + path.string());
}

bool run_frame(FrameRunner& runner, const fs::path& folder) {
  std::map<std::string, std::string> files;
  for (const std::string& name : runner.input_names()) files[name] = read(file_of(folder, name));
  try {
    const FrameRunner::Tensors outputs = runner.run({files.begin(), files.end()});
    fs::create_directory(folder / "out");
    for (const auto& [name, bytes] : outputs) write(file_of(folder / "out", name), bytes);
    std::cout << folder.string() << (runner.used_graph() ? ": ran as a CUDA graph\n" : ": ran\n");
    return true;
  } catch (const FrameRefused& reason) {
    std::cout << folder.string() << ": refused: " << reason.what() << '\n';
    return false;
  }
}

}  // namespace

int main(int count, char** arguments) {
  if (count < 4) {
    std::cerr << "Usage: run_frames model.engine libtrtconv_trt" << NV_TENSORRT_MAJOR << ".so FRAME...\n";
    return 2;
  }
  try {
    FrameRunner runner(read(arguments[1]), fs::absolute(arguments[2]));
    int refused = 0;
    for (int index = 3; index < count; ++index) refused += !run_frame(runner, arguments[index]);
    return refused ? 1 : 0;
  } catch (const std::exception& error) {
    std::cerr << "Error: " << error.what() << '\n';
    return 2;
  }
}
