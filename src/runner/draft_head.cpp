#include "runner/draft_head.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/arithmetic.h"

namespace stoker {

DraftHead::Input::Input(Arena& arena, const InputSizes& sizes)
    : first_hidden(arena.take<RowMove>(sizes.sequences)),
      tokens(arena.take<TokenId>(sizes.guesses)),
      places(arena.take<TokenPlace>(sizes.guesses)),
      sequences(arena.take<SequenceRows>(sizes.guesses)),
      samples(arena.take<SampleRow>(sizes.guesses)),
      page_table(arena.take<PageId>(sizes.pages)) {}

DraftHead::Memory::Memory(Arena& arena, const StepLimits& limits) {
  const size_t width = limits.width;
  hidden = {arena.take<float>(width * limits.sequences * limits.residual_streams), limits.sequences,
            limits.width};
  gathered = {arena.take<float>(limits.drafting * width), limits.drafting, limits.width};
  last_rows = arena.take<RowMove>(limits.samples);
  sampled = arena.take<SampledToken>(limits.drafting);
  input = arena.take<std::byte>(staging_bytes(limits));
}

size_t DraftHead::device_bytes(const StepLimits& limits) { return arena_bytes<Memory>(limits); }

size_t DraftHead::staging_bytes(const StepLimits& limits) {
  const size_t sequences = limits.drafting;
  return arena_bytes<Input>(InputSizes{.sequences = sequences,
                                       .guesses = sequences * limits.tentative,
                                       .pages = sequences * divide_up(limits.sequence_length, kPageTokens)});
}

DraftHead::DraftHead(PipelineStage& stage, const Sampler& sampler, const StepLimits& limits, Embed embed)
    : stage_(stage),
      device_(stage.device()),
      sampler_(sampler),
      places_(limits),
      embed_(std::move(embed)),
      of_streams_(stage.shard().draft_head().blocks.front().as<StreamsDraftInput>()),
      device_buffer_(device_.allocate(device_bytes(limits))),
      memory_(lay_out<Memory>(device_buffer_.get(), limits)),
      staging_{device_.allocate_staging(staging_bytes(limits)),
               device_.allocate_staging(staging_bytes(limits))} {}

PartialSums DraftHead::guess(const Step& step) {
  // With the deepest first, each pass goes on with the first rows of the pass before.
  std::vector<const Chunk*> chunks;
  for (const Chunk& chunk : step.chunks) {
    if (chunk.head_guesses() > 0) chunks.push_back(&chunk);
  }
  if (chunks.empty()) return {};
  std::ranges::stable_sort(chunks, std::greater{}, &Chunk::head_guesses);
  const Input input = upload(chunks);
  const MatrixWeight& output_matrix = *stage_.shard().find_matrix(Declarations::MatrixUse::kLogits);
  PartialSums hidden = gather_hidden(input.first_hidden, static_cast<int>(chunks.size()));
  PartialSums logits;
  for (int pass = 0, first = 0; pass < chunks.front()->head_guesses(); ++pass) {
    while (chunks.back()->head_guesses() <= pass) chunks.pop_back();
    const int rows = hidden.rows = static_cast<int>(chunks.size());
    const Batch batch{.rows = rows,
                      .sequences = rows,
                      .decode_rows = rows,
                      .most_rows = 1,
                      .next_tokens = input.tokens + first,
                      .full = {input.places + first, input.sequences + first},
                      .page_table = input.page_table,
                      .outputs = rows,
                      .output_rows = {0, rows}};
    const Streams streams = run_layer_on(batch, hidden, batch.output_rows);
    hidden = sums_of(streams.input, device_);
    logits = output_matrix.multiply(device_, streams.input);
    device_.sample({.logits = logits,
                    .rows = input.samples + first,
                    .uses = sampler_.uses(),
                    .token_table = sampler_.token_table(),
                    .out = memory_.sampled});
    sampler_.share_tokens();
    first += rows;
  }
  return logits;
}

DraftHead::Input DraftHead::upload(std::span<const Chunk* const> chunks) {
  InputSizes sizes{.sequences = chunks.size()};
  for (const Chunk* chunk : chunks) {
    sizes.guesses += chunk->head_guesses();
    sizes.pages += chunk->pages.size();
  }
  std::swap(staging_[0], staging_[1]);
  const auto staged = lay_out<Input>(staging_[0].get(), sizes);
  for (int pass = 0, next = 0; pass < chunks.front()->head_guesses(); ++pass) {
    int first_page = 0;
    for (int row = 0; row < std::ssize(chunks) && pass < chunks[row]->head_guesses(); ++row, ++next) {
      const Chunk& chunk = *chunks[row];
      if (pass == 0) {
        staged.first_hidden[row] = {chunk.slot, row};
        std::ranges::copy(chunk.pages, staged.page_table + first_page);
      }
      // The first pass finds its keys and values stored already, in a page that others may share by now.
      const int position = chunk.start - 1 + pass;
      staged.places[next] = {position, pass == 0 ? -1 : chunk.pages[position / kPageTokens],
                             rope_offsets_at(chunk.image_grids, position)};
      staged.sequences[next] = {
          .first_row = row, .rows = 1, .length = position + 1, .first_page = first_page};
      staged.tokens[next] = pass == 0 ? chunk.tokens[0] : token_reference(places_.of_input(chunk.slot, pass));
      staged.samples[next] = {.params = *chunk.sampling,
                              .slot = chunk.slot,
                              .position = position + 2,
                              .forced = -1,
                              .top_logprobs = -1,
                              .mask = -1,
                              .place = places_.of_input(chunk.slot, pass + 1)};
      first_page += static_cast<int>(chunk.pages.size());
    }
  }
  device_.upload(memory_.input, staging_[0].get(), arena_bytes<Input>(sizes));
  return lay_out<Input>(memory_.input, sizes);
}

void DraftHead::follow(const Streams& result, bool has_sampled) {
  Batch batch = stage_.batch();
  if (has_sampled) keep_hidden(result, batch);
  // The step has normalised only the rows that it returns.
  batch.outputs = batch.rows;
  batch.samples = 0;
  batch.output_rows = {0, batch.rows};
  batch.picked_rows = nullptr;
  batch.next_tokens = nullptr;  // `embed_` then takes those of its own stage's batch.
  Streams streams(stage_.memory().streams(), batch.rows);
  if (!of_streams_) run_layer(stage_.shard().output().blocks, device_, batch, streams);
  run_layer_on(batch, sums_of(streams.input, device_), /*wanted=*/{});
}

View<float> DraftHead::hidden_of(int stream) const {
  return {memory_.hidden.row(stream * memory_.hidden.rows), memory_.hidden.rows, memory_.hidden.columns};
}

// Several streams go back to the residual, and then nothing is returned.
PartialSums DraftHead::gather_hidden(const RowMove* moves, int count) {
  const Streams streams(stage_.memory().streams(), count);
  for (int stream = 0; stream < streams.count(); ++stream) {
    device_.copy_rows({.from = sums_of(hidden_of(stream)),
                       .to = of_streams_ ? streams.residual(stream) : memory_.gathered,
                       .moves = moves,
                       .move_count = count});
  }
  return of_streams_ ? PartialSums{} : sums_of(memory_.gathered);
}

void DraftHead::keep_hidden(const Streams& result, const Batch& batch) {
  for (int stream = 0; stream < result.count(); ++stream) {
    device_.copy_rows(
        {.from = of_streams_ ? sums_of(result.residual(stream)) : sums_of(result.input, device_),
         .to = hidden_of(stream),
         .moves = memory_.last_rows,
         .move_count = batch.samples,
         .picked_rows = of_streams_ ? batch.picked_rows : nullptr});
  }
}

Streams DraftHead::run_layer_on(const Batch& batch, PartialSums hidden, IndexRange wanted) {
  Streams streams(stage_.memory().streams(), batch.rows);
  if (of_streams_) {
    of_streams_->keep_hidden(device_, streams);
  } else {
    streams.output = hidden;
  }
  embed_(batch.next_tokens, batch.rows);
  streams.wanted = wanted;
  run_layer(stage_.shard().draft_head().blocks, device_, batch, streams);
  return streams;
}

}  // namespace stoker
