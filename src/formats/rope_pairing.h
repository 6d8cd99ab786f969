#pragma once

namespace stoker {

// Which two dimensions of a head turn together. It follows from the order in which a file stores the rows
// of its query and key matrices.
enum class RopePairing {
  kHalves,    // i with i + rotated/2.
  kAdjacent,  // 2i with 2i + 1: Llama in GGUF.
};

}  // namespace stoker
