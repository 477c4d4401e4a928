// An interpreter that computes nothing. sketch_host.cpp gives its tensors their sizes.
#pragma once
#include <stddef.h>
#include <stdint.h>

#include "../schema/schema_generated.h"
#include "micro_mutable_op_resolver.h"

enum TfLiteStatus { kTfLiteOk, kTfLiteError };

struct TfLiteTensor {
  union { int8_t *int8; } data;
  size_t bytes;
};

namespace tflite {
class MicroInterpreter {
 public:
  MicroInterpreter(const Model *model, const MicroOpResolver &operators, uint8_t *arena, size_t arena_bytes);
  TfLiteStatus AllocateTensors() { return kTfLiteOk; }
  TfLiteStatus Invoke() { return kTfLiteOk; }
  TfLiteTensor *input(size_t n) { return &tensors_[n]; }
  TfLiteTensor *output(size_t n) { return &tensors_[1 + n]; }
  size_t outputs_size() const { return outputs_; }

 private:
  TfLiteTensor tensors_[6];
  size_t outputs_;
};
}  // namespace tflite
