#pragma once

#include "models/decoder.h"

namespace stoker {

// RoPE: plain, or with linear, Llama 3, YaRN or proportional scaling. Throws Error for any other kind.
Positions read_positions(ModelSource& source, const DecoderShape& shape);

}  // namespace stoker
