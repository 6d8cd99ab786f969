#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "formats/quantization_config.h"
#include "formats/stored_tensor.h"

// A quantised weight's codes, scales and zero points become one tensor, under the name that the unquantised
// model has for it. Types and shapes decide, tensor by tensor, since a checkpoint may mix schemes. Headers
// are enough for it, so a model can be judged before its download.
namespace stoker {

struct ImportedTensors {
  std::vector<StoredTensor>
      tensors;  // Without the scales for activations and KV, which Stoker finds as it runs.

  // By name, why a weight could not be imported. That is no error unless a model reads it.
  std::unordered_map<std::string, std::string> faults;
};

ImportedTensors import_safetensors(std::vector<StoredTensor> tensors, const QuantizationConfig& config);

// Joins NVFP4 and FP8 weights with their ".scale" tensors.
ImportedTensors import_gguf(std::vector<StoredTensor> tensors);

}  // namespace stoker
