#pragma once

#include <memory>
#include <optional>

#include "blocks/ngram_embedding.h"
#include "models/decoder.h"

namespace stoker {

// The layer that has an n-gram embedding, counted from 0, if any has. Throws Error.
std::optional<int> find_ngram_layer(Decoder& decoder);

// Throws Error.
NgramEmbedding read_ngram_embedding(Decoder& decoder, int layer, int streams);

}  // namespace stoker
