#include "server/metrics.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include <prometheus/histogram.h>
#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>

#include "step/tier_sizes.h"

namespace stoker::api {
namespace {

using prometheus::ClientMetric;
using prometheus::Histogram;
using prometheus::MetricType;
using Labels = std::vector<ClientMetric::Label>;

// 1, 2.5, 5, 10, 25... from one power of ten up to another.
Histogram::BucketBoundaries decades(int first_exponent, int end_exponent) {
  Histogram::BucketBoundaries bounds;
  for (int exponent = first_exponent; exponent < end_exponent; ++exponent) {
    const double scale = std::pow(10, std::abs(exponent));
    for (const double step : {1.0, 2.5, 5.0}) bounds.push_back(exponent < 0 ? step / scale : step * scale);
  }
  return bounds;
}

}  // namespace

class MetricsPage {
 public:
  void begin_model(const std::string& name) { labels_ = {{"engine", "0"}, {"model_name", name}}; }

  void gauge(const std::string& name, const char* help, double value, Labels labels = {}) {
    add(name, help, MetricType::Gauge, {.label = std::move(labels), .gauge = {value}});
  }

  void counter(const std::string& name, const char* help, double value, Labels labels = {}) {
    add(name, help, MetricType::Counter, {.label = std::move(labels), .counter = {value}});
  }

  void histogram(const std::string& name, const char* help, const Histogram& histogram) {
    add(name, help, MetricType::Histogram, histogram.Collect());
  }

  std::string text() const { return prometheus::TextSerializer().Serialize(families_); }

 private:
  void add(const std::string& name, const char* help, MetricType type, ClientMetric metric) {
    auto family = std::ranges::find(families_, name, &prometheus::MetricFamily::name);
    if (family == families_.end()) family = families_.insert(family, {name, help, type});
    metric.label.insert(metric.label.end(), labels_.begin(), labels_.end());
    family->metric.push_back(std::move(metric));
  }

  Labels labels_;
  std::vector<prometheus::MetricFamily> families_;
};

namespace {

void add_engine_metrics(const EngineStatistics& engine, MetricsPage& page) {
  page.gauge("vllm:num_requests_running", "Requests that take part in the engine's steps.", engine.running);
  page.gauge("vllm:num_requests_waiting", "Requests in the queue, preempted ones included.", engine.waiting);
  page.counter("vllm:prompt_tokens_total", "Prompt tokens read, cached ones included.", engine.prompt_tokens);
  page.counter("vllm:generation_tokens_total", "Tokens generated.", engine.generated_tokens);
  page.counter("vllm:num_preemptions_total", "Times that a request was preempted for want of pages.",
               engine.preemptions);
  page.counter("stoker:steps_total", "Passes through the model.", engine.steps);
  page.counter("stoker:images_encoded_total", "Passes through the vision encoder, one for each image.",
               engine.encoded_images);
  page.gauge("vllm:cache_config_info", "The size of the KV pool, in the labels.", 1,
             {{"block_size", std::to_string(engine.page_tokens)},
              {"num_gpu_blocks", std::to_string(engine.pages())},
              {"kv_cache_size_tokens", std::to_string(int64_t{engine.pages()} * engine.page_tokens)},
              {"enable_prefix_caching", "True"}});

  // Routers and dashboards read either generation of these names.
  for (const char* name : {"vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"}) {
    page.gauge(name, "The share of the KV pool that running requests hold, from 0 to 1.", engine.kv_usage());
  }
  for (const std::string stem : {"vllm:prefix_cache", "vllm:gpu_prefix_cache"}) {
    page.counter(stem + "_queries_total", "Prompt tokens looked up in the prefix cache.",
                 engine.prefix_queries);
    page.counter(stem + "_hits_total", "Prompt tokens found in the prefix cache.", engine.prefix_hits);
  }
}

void add_draft_metrics(const DraftStatistics& drafts, MetricsPage& page) {
  page.counter("vllm:spec_decode_num_drafts_total", "Times that a request had draft tokens in a step.",
               drafts.drafts);
  page.counter("vllm:spec_decode_num_draft_tokens_total", "Draft tokens.", drafts.guesses);
  page.counter("vllm:spec_decode_num_accepted_tokens_total", "Draft tokens that were accepted.",
               drafts.accepted);
  for (int place = 0; place < drafts.deepest; ++place) {
    page.counter("vllm:spec_decode_num_accepted_tokens_per_pos_total",
                 "The same, by their place in the draft.", drafts.accepted_at[place],
                 {{"position", std::to_string(place)}});
  }
}

void add_tier_metrics(const EngineStatistics& engine, MetricsPage& page) {
  const auto label = [](Tier tier) {
    constexpr PerTier<const char*> kNames{{"pool", "ram", "disk"}};
    return Labels{{"tier", kNames[tier]}};
  };
  for (const Tier tier : kTiers) {
    page.counter("stoker:cache_hit_tokens_total", "Prompt tokens found in the prefix cache, by where.",
                 engine.tiers[tier].hit_tokens, label(tier));
  }
  for (const Tier tier : kTiers) {
    page.gauge("stoker:cache_bytes", "What the pages and recurrent states in a tier take.",
               total_bytes(engine.tiers[tier].filled, engine.entry_bytes), label(tier));
  }
  for (const Tier tier : kTiers) {
    page.gauge("stoker:cache_capacity_bytes", "What a tier can hold now. RAM's grows as it is pinned.",
               total_bytes(engine.tiers[tier].capacity, engine.entry_bytes), label(tier));
  }
  if (engine.entry_bytes[EntryKind::kSnapshot] == 0) return;
  for (const Tier tier : kTiers) {
    page.counter("stoker:cache_hit_snapshots_total", "Snapshots that requests have started from, by where.",
                 engine.tiers[tier].hit_snapshots, label(tier));
  }
  for (const Tier tier : kTiers) {
    page.gauge("stoker:cache_states", "Snapshots in a tier; in the pool, the states of running requests too.",
               engine.tiers[tier].filled[EntryKind::kSnapshot], label(tier));
  }
  for (const Tier tier : kTiers) {
    page.gauge("stoker:cache_capacity_states", "The recurrent states that a tier can hold now.",
               engine.tiers[tier].capacity[EntryKind::kSnapshot], label(tier));
  }
}

void add_stage_metrics(const EngineStatistics& engine, MetricsPage& page) {
  page.gauge("stoker:load_stage", "The stage that serves; 3 is the whole model.", engine.load_stage);
  page.gauge("stoker:load_fetched_stage", "The last stage whose layers have arrived.", engine.fetched_stage);
  page.gauge("stoker:load_catching_up", "1 while the cache has pages of an earlier stage.",
             engine.is_catching_up ? 1 : 0);
  page.gauge("stoker:load_residual_bytes", "Memory for the inputs that repairs start from.",
             engine.residual_bytes);
  page.counter("stoker:load_repaired_tokens_total", "Tokens whose later layers were computed again.",
               engine.repaired_tokens);
}

}  // namespace

struct Metrics::Histograms {
  Histogram first_token{decades(-3, 4)};
  Histogram between_tokens{decades(-3, 2)};
  Histogram per_token{decades(-3, 2)};
  Histogram decode_time{decades(-2, 4)};
  Histogram total_time{decades(-2, 4)};
  Histogram prompt_tokens{decades(1, 6)};
  Histogram generated_tokens{decades(1, 6)};
};

Metrics::Metrics() : histograms_(std::make_unique<Histograms>()) {}
Metrics::~Metrics() = default;

void Metrics::count_first_token(Seconds since_arrival) {
  histograms_->first_token.Observe(since_arrival.count());
}

void Metrics::count_later_token(Seconds since_previous) {
  histograms_->between_tokens.Observe(since_previous.count());
}

void Metrics::count(const FinishedSequence& sequence) {
  ++finished_.at(sequence.reason);
  histograms_->total_time.Observe(sequence.total_time.count());
  histograms_->prompt_tokens.Observe(sequence.prompt_tokens);
  histograms_->generated_tokens.Observe(sequence.generated_tokens);
  if (sequence.generated_tokens < 2) return;
  histograms_->decode_time.Observe(sequence.decode_time.count());
  histograms_->per_token.Observe(sequence.decode_time.count() / (sequence.generated_tokens - 1));
}

std::string Metrics::render(std::span<const Metrics> all, const ModelSet& models) {
  MetricsPage page;
  for (int index = 0; index < models.size(); ++index) {
    const ModelStatus model = models.status(index);
    page.begin_model(model.name);
    add_engine_metrics(model.statistics, page);
    add_draft_metrics(model.statistics.drafts, page);
    add_tier_metrics(model.statistics, page);
    add_stage_metrics(model.statistics, page);
    all[index].add_to(page);
    if (models.is_fixed()) continue;
    page.gauge("stoker:model_loaded", "1 while the model is in memory.", model.is_loaded ? 1 : 0);
    page.counter("stoker:model_loads_total", "Times that the model was loaded.", model.loads);
  }
  return page.text();
}

void Metrics::add_to(MetricsPage& page) const {
  for (const auto& [reason, count] : finished_) {
    page.counter("vllm:request_success_total", "Requests that have ended.", count,
                 {{"finished_reason", std::string(reason)}});
  }
  const Histograms& all = *histograms_;
  page.histogram("vllm:time_to_first_token_seconds", "From arrival to the first token.", all.first_token);
  for (const char* name : {"vllm:inter_token_latency_seconds", "vllm:time_per_output_token_seconds"}) {
    page.histogram(name, "From one token to the next.", all.between_tokens);
  }
  page.histogram("vllm:request_time_per_output_token_seconds", "A request's mean time between tokens.",
                 all.per_token);
  page.histogram("vllm:request_decode_time_seconds", "From the first token to the last.", all.decode_time);
  page.histogram("vllm:e2e_request_latency_seconds", "From arrival to the end.", all.total_time);
  page.histogram("vllm:request_prompt_tokens", "A request's prompt tokens.", all.prompt_tokens);
  page.histogram("vllm:request_generation_tokens", "A request's generated tokens.", all.generated_tokens);
}

}  // namespace stoker::api
