#include "blocks/mlp.h"

#include <numeric>

#include "blocks/splitter.h"

namespace stoker {

// A GPU pads the inputs of a matrix to a multiple of 128, so any other cut would waste its time.
void Mlp::split(Splitter& splitter) {
  const int width = down.inputs();
  const int least = Splitter::column_unit(down, 1);
  const int best = std::lcm(least, 128);
  const IndexRange own =
      splitter.share(width, width >= best * splitter.ranks() ? best : least, "columns of an MLP");
  splitter.cut_outputs(gate_and_up, Selection().then(width, 1, own).then(width, 1, own));
  splitter.cut_inputs(down, Selection().then(width, 1, own));
  splitter.keep(scale);
}

}  // namespace stoker
