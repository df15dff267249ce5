#pragma once

#include <iosfwd>
#include <string>
#include <vector>

namespace fusel {

/// The CPU, or one CUDA GPU.
class Device {
 public:
  Device() = default;
  static Device cpu() { return {}; }
  /// Throws, saying why, if there is no such GPU or it is too old.
  static Device cuda(int index = 0);
  /// The first usable GPU if there is one, else the CPU.
  static Device best();

  bool is_cpu() const { return index_ < 0; }
  bool is_cuda() const { return index_ >= 0; }
  /// The GPU's number; -1 for the CPU.
  int index() const { return index_; }
  /// The GPU's model, or "CPU".
  std::string name() const;

  friend bool operator==(Device, Device) = default;

 private:
  explicit Device(int index) : index_(index) {}
  int index_ = -1;
};

/// The GPUs that CUDA lists, or 0 if fusel can use none of them.
int cuda_device_count();

/// Says why each unusable GPU here is so: its age, its driver, or a build without CUDA.
std::vector<std::string> unusable_gpus();

/// Whether kernels written for compute capability 9.0 run on such a GPU. They do unless this or
/// the environment variable FUSEL_PORTABLE_KERNELS=1 forces the general path.
void set_portable_kernels(bool portable);
bool portable_kernels();

/// Whether every op gives the same bits on every run. That slows a few on a GPU: scatter(),
/// scatter_add(), and the backward of gather(), index_select() and attention.
void set_deterministic(bool required);
bool deterministic();

/// "cpu" or "cuda:0".
std::string to_string(Device device);
std::ostream& operator<<(std::ostream& out, Device device);

}  // namespace fusel
