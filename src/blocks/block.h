#pragma once

#include <concepts>
#include <memory>
#include <utility>
#include <vector>

#include "blocks/batch.h"
#include "blocks/declarations.h"
#include "blocks/streams.h"

namespace stoker {

class Splitter;

// A kind of block is a plain struct of settings and weights with two methods.
//
// `declare` lists the members that need memory: weights, scratch and state. That one list serves to order the
// reading of the file, to size a plan and to load. `run` may be called once the runner has filled those
// members in. It only queues operations, so that it can be captured in a graph.
//
// A third method, `split(Splitter&)`, is optional. Without it, tensor parallelism runs the block whole on
// each device.
template <typename Kind>
concept BlockKind =
    requires(Kind& kind, Declarations& declarations, Device& device, const Batch& batch, Streams& streams) {
      kind.declare(declarations);
      std::as_const(kind).run(device, batch, streams);
    };

// Holds a block of any kind, by value. Each device loads a copy of its own, so those in a ModelSpec stay as
// the family made them. Moving a Block leaves its members where they are.
class Block {
 public:
  template <typename Kind>
    requires(!std::same_as<Kind, Block> && BlockKind<Kind>)
  Block(Kind kind) : held_(std::make_unique<Holder<Kind>>(std::move(kind))) {}  // NOLINT(*-explicit-*)

  Block(const Block& other) : held_(other.held_->copy()) {}
  Block(Block&&) noexcept = default;
  Block& operator=(Block other) noexcept {
    held_ = std::move(other.held_);
    return *this;
  }
  ~Block() = default;

  void declare(Declarations& declarations) { held_->declare(declarations); }
  void run(Device& device, const Batch& batch, Streams& streams) const { held_->run(device, batch, streams); }
  void split(Splitter& splitter) { held_->split(splitter); }

  // Null if the block is of another kind.
  template <typename Kind>
  const Kind* as() const {
    const auto* holder = dynamic_cast<const Holder<Kind>*>(held_.get());
    return holder ? &holder->kind : nullptr;
  }

 private:
  struct Held {
    virtual ~Held() = default;
    virtual std::unique_ptr<Held> copy() const = 0;
    virtual void declare(Declarations& declarations) = 0;
    virtual void run(Device& device, const Batch& batch, Streams& streams) const = 0;
    virtual void split(Splitter& splitter) = 0;
  };

  template <typename Kind>
  struct Holder final : Held {
    explicit Holder(Kind value) : kind(std::move(value)) {}

    std::unique_ptr<Held> copy() const override { return std::make_unique<Holder>(kind); }
    void declare(Declarations& declarations) override { kind.declare(declarations); }
    void run(Device& device, const Batch& batch, Streams& streams) const override {
      kind.run(device, batch, streams);
    }
    void split([[maybe_unused]] Splitter& splitter) override {
      if constexpr (requires { kind.split(splitter); }) kind.split(splitter);
    }

    Kind kind;
  };

  std::unique_ptr<Held> held_;
};

// Blocks that run in this order, and are loaded and placed on a device together.
using Layer = std::vector<Block>;

// Stops early once no row is left to compute.
void run_layer(const Layer& layer, Device& device, const Batch& batch, Streams& streams);

// A copy of a layer, with what its blocks declare. The declarations point into the blocks.
struct DeclaredLayer {
  explicit DeclaredLayer(Layer layer) : blocks(std::move(layer)), declared(blocks.size()) {
    for (size_t i = 0; i < blocks.size(); ++i) blocks[i].declare(declared[i]);
  }
  DeclaredLayer(DeclaredLayer&&) noexcept = default;

  // The tensors of all its weights, in the order of loading.
  std::vector<const StoredTensor*> tensors() const;

  // Null if it has none. A layer has at most one block with experts.
  RoutedExperts* experts() const;

  Layer blocks;
  std::vector<Declarations> declared;  // One for each block.
};

}  // namespace stoker
