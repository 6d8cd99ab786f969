#include "runner/device_executor.h"

#include <algorithm>
#include <array>
#include <functional>
#include <utility>

#include "base/error.h"

namespace stoker {
namespace {

std::vector<std::unique_ptr<PipelineStage>> make_stages(const ModelSpec& spec,
                                                        std::vector<Assignment> assignments,
                                                        const StepLimits& limits,
                                                        const RunnerOptions& options) {
  std::vector<std::unique_ptr<PipelineStage>> stages;
  stages.reserve(assignments.size());
  for (auto& [device, shard, collective] : assignments) {
    stages.push_back(std::make_unique<PipelineStage>(spec, std::move(device), shard, limits, options,
                                                     std::move(collective)));
  }
  return stages;
}

size_t relayed_token_bytes(const DeclaredShard& shard, const StepLimits& limits) {
  const bool relays = shard.is_first() && !shard.is_last();
  return relays ? (TokenPlaces(limits).size() + limits.tokens) * sizeof(TokenId) : 0;
}

bool refers_to_unseen_tokens(const Step& step) {
  return std::ranges::any_of(
      step.chunks, [](const Chunk& chunk) { return chunk.tokens.empty() || chunk.head_guesses() > 0; });
}

void send(const Streams& sent, Relay& relay, PipelineStage& to) {
  const Streams received(to.memory().streams(), sent.rows.count);
  std::vector<Copy> copies(sent.count());
  for (int stream = 0; stream < sent.count(); ++stream) {
    const View<float> residual = sent.residual(stream);
    copies[stream] = {received.residual(stream).data, residual.data,
                      sizeof(float) * residual.rows * residual.columns};
  }
  relay.carry(copies);
}

}  // namespace

size_t DeviceExecutor::working_bytes(const DeclaredShard& shard, const DeviceSizes& device,
                                     const StepLimits& limits) {
  return PipelineStage::working_bytes(shard, device, limits) +
         (shard.is_last() ? Sampler::device_bytes(limits) : 0) +
         (shard.has_draft_head() ? DraftHead::device_bytes(limits) : 0) + relayed_token_bytes(shard, limits);
}

DeviceExecutor::DeviceExecutor(const ModelSpec& spec, std::vector<Assignment> assignments,
                               const StepLimits& limits, const RunnerOptions& options)
    : limits_(limits),
      stages_(make_stages(spec, std::move(assignments), limits, options)),
      sampler_(stages_.back()->device(), limits, stages_.back()->collective()) {
  for (const auto& stage : stages_) probes_.push_back(stage->device().make_fence());
  if (stages_.size() > 1) connect_stages();
  for (const auto& stage : stages_) {
    if (NgramGatherer* ngrams = stage->ngrams())
      ngrams->set_token_source(stages_.back()->device(), sampler_.token_table());
  }
  STOKER_CHECK(limits.has_draft_head == stages_.back()->shard().has_draft_head());
  if (!limits.has_draft_head) return;
  draft_head_.emplace(*stages_.back(), sampler_, limits,
                      std::bind_front(&DeviceExecutor::embed_for_head, this));
}

void DeviceExecutor::connect_stages() {
  const DeclaredShard& shard = first_stage().shard();
  const size_t stream_bytes = sizeof(float) * limits_.tokens * shard.width() * shard.residual_streams();
  for (size_t i = 1; i < stages_.size(); ++i)
    onward_.emplace_back(stages_[i - 1]->device(), stages_[i]->device(), stream_bytes);
  Device& first = first_stage().device();
  Device& last = stages_.back()->device();
  relayed_tokens_ = first.allocate(relayed_token_bytes(shard, limits_));
  tokens_back_.emplace(last, first, relayed_token_bytes(shard, limits_));
  if (limits_.has_draft_head) embeddings_onward_.emplace(first, last, stream_bytes);
}

bool DeviceExecutor::is_asynchronous() const {
  return std::ranges::all_of(stages_, [](const auto& stage) { return stage->is_asynchronous(); });
}

PagePools DeviceExecutor::pools_of(const ShardMemory::Pool& (ShardMemory::*pool_of)() const) const {
  PagePools pools;
  for (const auto& stage : stages_) {
    const ShardMemory::Pool& pool = (stage->memory().*pool_of)();
    if (!pool.regions.empty()) pools.add(stage->device(), pool.regions);
  }
  return pools;
}

void DeviceExecutor::run_layers(const Step& step) {
  check_files();
  if (draft_head_) draft_head_->guess(step);
  Streams streams = stages_.front()->run(step, first_stage_tokens(refers_to_unseen_tokens(step)));
  for (size_t i = 1; i < stages_.size(); ++i) {
    send(streams, onward_[i - 1], *stages_[i]);
    streams = stages_[i]->run(step, nullptr);
  }
  result_ = streams;
  is_repair_ = step.first_layer > 0;
  hidden_ = HiddenStates(step, streams.input);
}

// The next step's layers may overwrite the hidden states before `collect`, so their copy is queued here.
void DeviceExecutor::sample(std::span<const SampleRequest> samples) {
  sampler_.queue(result_->output, samples, draft_head_ ? draft_head_->last_rows() : nullptr);
  arriving_ = hidden_;
  if (!arriving_.is_empty()) {
    Device& device = stages_.back()->device();
    if (!hidden_staging_)
      hidden_staging_ = device.allocate_staging(limits_.tokens * arriving_.row_bytes(device));
    arriving_.queue_download(device, hidden_staging_.get());
  }
  has_sampled_ = !samples.empty();
  if (draft_head_ && !is_repair_) draft_head_->follow(*result_, has_sampled_);
  sampler_.queue_download();
}

StepResult DeviceExecutor::collect() {
  StepResult result = sampler_.collect();
  check_files();
  result.hidden = arriving_.read(stages_.back()->device(), hidden_staging_.get());
  return result;
}

void DeviceExecutor::check_files() const {
  if (file_watch_) file_watch_->throw_if_changed();
}

void DeviceExecutor::check_device() {
  check_files();
  for (const auto& probe : probes_) {
    probe->place();
    probe->wait();
  }
}

// Bringing them over makes the first stage wait for the last.
const TokenId* DeviceExecutor::first_stage_tokens(bool are_needed) {
  if (!relayed_tokens_) return sampler_.token_table();
  if (are_needed) {
    tokens_back_->carry(std::array{
        Copy{relayed_tokens_.get(), sampler_.token_table(), TokenPlaces(limits_).size() * sizeof(TokenId)}});
  }
  return reinterpret_cast<const TokenId*>(relayed_tokens_.get());
}

void DeviceExecutor::embed_for_head(const TokenId* tokens, int count) {
  PipelineStage& first = first_stage();
  if (!relayed_tokens_) {
    first.embed(tokens ? tokens : first.batch().next_tokens, count, sampler_.token_table());
    return;
  }
  auto* relayed = reinterpret_cast<TokenId*>(relayed_tokens_.get()) + TokenPlaces(limits_).size();
  if (tokens) tokens_back_->carry(std::array{Copy{relayed, tokens, count * sizeof(TokenId)}});
  // Stages may pad a batch differently.
  const Streams embedded = tokens
                               ? first.embed(relayed, count, first_stage_tokens(/*are_needed=*/true))
                               : first.embed(first.batch().next_tokens, std::min(count, first.batch().rows),
                                             first_stage_tokens(has_sampled_));
  send(embedded, *embeddings_onward_, *stages_.back());
}

}  // namespace stoker
