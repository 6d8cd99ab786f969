#pragma once

#include "device/cuda/runtime.h"

// The operations between two products. All widths are multiples of 8.
namespace stoker::cuda {

void normalize(const Queue& queue, const NormalizeArgs& args);
void layer_norm(const Queue& queue, const LayerNormArgs& args);
void add_bias(const Queue& queue, const AddBiasArgs& args);
void copy_rows(const Queue& queue, const CopyRowsArgs& args);
void gate(const Queue& queue, const GateArgs& args);
void cap_logits(const Queue& queue, const CapLogitsArgs& args);
void rotate_and_store(const Queue& queue, const RotateAndStoreArgs& args);

}  // namespace stoker::cuda
