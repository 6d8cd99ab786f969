#include "cli/several_models.h"

#include <algorithm>
#include <future>
#include <map>
#include <set>

#include "base/log.h"
#include "base/secrets.h"
#include "cli/command.h"
#include "host/resources.h"
#include "plan/footprint.h"
#include "plan/load_guard.h"

namespace stoker::cli {
namespace {

// The KV cache, in tokens, that each model must have for them to be loaded together. Whoever names models
// wants them together. Of all that is downloaded, few are used at once, and those should not be cramped.
constexpr int kContextOfNamedModels = 4096;
constexpr int kContextOfFoundModels = 32768;

void refuse_flags_for_one_model(const std::vector<ModelOptions>& models) {
  for (const ModelOptions& model : models) {
    if (model.start.is_progressive() || model.start.stage_file)
      throw UsageError(
          "A progressive start is for one model that stays loaded, not for several or with --idle-unload.");
    if (std::set(model.device.cards.begin(), model.device.cards.end()).size() < model.device.cards.size())
      throw UsageError("--device may name a card twice only for one model that stays loaded.");
    model.whole_plan();  // Refuses flags that contradict each other.
  }
}

// The models' claims are by card, so none takes further cards for itself. And the ranks of one model would
// wait for each other behind the work of another, so tensor parallelism must be asked for.
void settle_cards(std::vector<ModelOptions>& models) {
  for (ModelOptions& model : models) {
    model.device.is_counted = true;
    if (models.size() > 1 && !model.whole_plan().split_mode) model.plan.split_mode = SplitMode::kLayer;
  }
}

// Other programs may have taken some of the card while the model was away.
void cut_budgets_to_free_memory(PlanOptions& options, const Machine& machine) {
  for (size_t card = 0; card < std::min(options.gpu_memory.size(), machine.gpus.size()); ++card) {
    const uint64_t free_bytes = machine.gpus[card].free_bytes;
    if (options.gpu_memory[card] > free_bytes) options.gpu_memory[card] = free_bytes - free_bytes / 20;
  }
}

bool loads_at_once(ModelSet& set, int index) {
  const auto loaded = std::make_shared<std::promise<bool>>();
  set.await_lease(index, {.on_loaded = [loaded](const ModelLease& /*lease*/) { loaded->set_value(true); },
                          .on_refused = [loaded](const std::string& /*reason*/) { loaded->set_value(false); },
                          .has_left = [] { return false; }});
  return loaded->get_future().get();
}

class SetBuilder {
 public:
  SetBuilder(std::vector<ModelOptions> models, const HostingOptions& hosting)
      : models_(std::move(models)), hosting_(hosting) {}

  std::unique_ptr<ModelSet> build() {
    ModelSetOptions options{.idle_time = hosting_.idle_time,
                            .parking_bytes = parking_bytes(),
                            .cache_folder = share_cache_folder(),
                            .engine = hosting_.engine};
    for (ModelOptions& model : models_) open(model);
    if (opened_.empty()) std::rethrow_exception(first_failure_);
    const SharedPlan shared =
        plan_together(to_place_, hosting_.are_found ? kContextOfFoundModels : kContextOfNamedModels);
    devices_.clear();
    options.capacity = shared.capacity;
    if (shared.cache_ram_bytes > 0)
      options.engine.ram_budget = std::make_shared<RamBudget>(shared.cache_ram_bytes);
    for (size_t i = 0; i < opened_.size(); ++i) prepare_loading(opened_[i], shared.models[i]);

    auto set = std::make_unique<ModelSet>(std::move(offers_), std::move(options));
    bool is_any_usable = false;
    for (size_t i = 0; i < opened_.size(); ++i) {
      const int index = opened_[i].offer;
      const bool waits = hosting_.are_found || !shared.models[i].is_resident;
      if (waits) log::info("{} is loaded when a request needs it.", set->name(index));
      is_any_usable = waits || loads_at_once(*set, index) || is_any_usable;
    }
    if (!is_any_usable) fail("No model could be loaded.");
    return set;
  }

 private:
  struct Opened {
    ModelOptions* options;
    int offer;
  };

  // Beside the plan, which stops at 80 % of RAM.
  uint64_t parking_bytes() const {
    const ModelOptions& any = models_.front();
    const uint64_t tenth = any.plan.ram.value_or(read_ram().total) / 10;
    return std::min(tenth, any.cache.ram_bytes.value_or(tenth));
  }

  std::optional<CacheFolder> share_cache_folder() {
    const CacheOptions& cache = models_.front().cache;
    if (!cache.folder || cache.disk_bytes == 0) return std::nullopt;
    CacheFolder folder(*cache.folder);
    for (ModelOptions& model : models_) model.cache.shared_folder = folder;
    return folder;
  }

  // Opened before any model takes memory, and only to plan with.
  const Devices& devices_for(const ModelOptions& options) {
    const auto known = devices_.find(options.device.cards);
    if (known != devices_.end()) return known->second;
    return devices_.emplace(options.device.cards, Devices::open(options.device, options.threads))
        .first->second;
  }

  void open(ModelOptions& options) {
    options.plan.is_one_of_several = models_.size() > 1 || hosting_.are_found;
    try {
      const Devices& devices = devices_for(options);
      std::unique_ptr<ServedModel> model = open_model(
          options, [&](const Checkpoint& headers) { check_before_download(headers, devices, options); });
      ModelToPlace to_place{.options = options.whole_plan(),
                            .cards = devices.gpus.empty() ? std::vector<int>() : options.device.cards,
                            .plan = [&spec = model->spec, &devices](const PlanOptions& plan) {
                              return plan_on(devices, spec, plan);
                            }};
      throw_if_refused(to_place.plan(to_place.options).report);
      auto watch = std::make_shared<const FileWatch>(files_of(*model));
      to_place_.push_back(std::move(to_place));
      opened_.push_back({&options, static_cast<int>(offers_.size())});
      offers_.push_back({.model = std::move(model), .alias = options.alias, .file_watch = std::move(watch)});
    } catch (const std::exception& error) {
      if (!first_failure_) first_failure_ = std::current_exception();
      if (hosting_.are_found) return log::warning("{} is not offered: {}", options.name(), error.what());
      if (models_.size() > 1) log::error("{} failed to load: {}", mask_secrets(options.name()), error.what());
      offers_.push_back({.model = std::make_unique<ServedModel>(mask_secrets(options.name()))});
    }
  }

  void prepare_loading(const Opened& opened, const Allotment& allotment) {
    ModelOptions& options = *opened.options;
    for (const Opened& other : opened_) {
      if (other.offer != opened.offer)
        options.cache.neighbours.push_back(name_in_cache(*offers_[other.offer].model->checkpoint));
    }
    OfferedModel& offer = offers_[opened.offer];
    offer.plan = allotment.plan;
    offer.claim = allotment.claim;
    offer.load = [options, budgets = allotment.options, watch = offer.file_watch](ServedModel& model,
                                                                                  EngineOptions engine) {
      watch->throw_if_changed();
      Start start;
      const auto take_devices = [&](PlanOptions& plan) {
        Devices devices = Devices::open(options.device, options.threads);
        cut_budgets_to_free_memory(plan, devices.machine);
        return devices;
      };
      start_engine(model, options, budgets, take_devices, start, std::move(engine));
    };
  }

  std::vector<ModelOptions> models_;
  const HostingOptions& hosting_;
  std::map<std::vector<int>, Devices> devices_;
  std::vector<OfferedModel> offers_;
  std::vector<Opened> opened_;
  std::vector<ModelToPlace> to_place_;  // As `opened_`.
  std::exception_ptr first_failure_;
};

}  // namespace

std::unique_ptr<ModelSet> start_models(std::vector<ModelOptions> models, const HostingOptions& hosting) {
  refuse_flags_for_one_model(models);
  settle_cards(models);
  return SetBuilder(std::move(models), hosting).build();
}

SharedPlan preview_shared_plan(const std::vector<ModelOptions>& models) {
  refuse_flags_for_one_model(models);
  std::vector<ModelOptions> settled = models;
  settle_cards(settled);
  std::deque<PlanPreview> previews;
  std::vector<ModelToPlace> to_place;
  for (const ModelOptions& options : settled) {
    const PlanPreview& preview = previews.emplace_back(options);
    PlanOptions given = preview.options();
    given.is_one_of_several = true;
    const Plan alone = preview.plan(given);
    throw_if_refused(alone.report);
    to_place.push_back({.options = given,
                        .cards = alone.report.gpus.empty() ? std::vector<int>() : options.device.cards,
                        .plan = [&preview](const PlanOptions& plan) { return preview.plan(plan); }});
  }
  return plan_together(to_place, kContextOfNamedModels);
}

}  // namespace stoker::cli
