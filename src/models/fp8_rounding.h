#pragma once

#include "models/spec.h"

namespace stoker {

// Makes the layers' matrices and experts FP8, with a scale for each row and leave to round activations too.
// They are rounded as a device loads them. Embeddings, the output matrix, routers and small matrices keep
// their type, as in published FP8 models. A model that is quantised already stays as it is.
void round_to_fp8(ModelSpec& spec);

}  // namespace stoker
