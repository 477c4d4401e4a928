#pragma once

namespace tflite {
struct MicroOpResolver {};

template <unsigned count>
struct MicroMutableOpResolver : MicroOpResolver {
  void AddFullyConnected() {}
  void AddSoftmax() {}
  void AddConcatenation() {}
};
}  // namespace tflite
