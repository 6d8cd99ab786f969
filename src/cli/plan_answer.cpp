#include "cli/plan_answer.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "base/units.h"

namespace stoker::cli {
namespace {

std::string describe_placement(const Plan& plan) {
  const Placement& placement = plan.placement;
  const int on_gpus = std::accumulate(placement.gpu_layers.begin(), placement.gpu_layers.end(), 0);
  if (on_gpus == 0) return plan.load_mode == LoadMode::kMmap ? "on the CPU, mapped from disk" : "on the CPU";
  if (placement.cpu_layers > 0)
    return fmt::format("with {} of {} layers on the CPU", placement.cpu_layers,
                       placement.cpu_layers + on_gpus);
  if (placement.has_ram_experts()) return "with MoE experts in RAM";
  if (placement.ram_mlp_count() > 0)
    return fmt::format("with {} of {} MLPs in RAM", placement.ram_mlp_count(), on_gpus);
  const auto cards = std::ranges::count_if(placement.gpu_layers, [](int layers) { return layers > 0; });
  return cards == 1 ? "wholly on the GPU"
                    : fmt::format("wholly on {} GPUs{}", cards,
                                  placement.splits_tensors() ? ", with tensor parallelism" : "");
}

// The note that has decided the verdict, unless that is ok.
const std::string& deciding_note(const MemoryReport& report) {
  return std::ranges::find(report.notes, report.verdict(), &Note::verdict)->text;
}

struct VariantRow {
  uint64_t weight_bytes;
  std::string text;
};

VariantRow row_for_variant(const std::string& name, const std::function<Plan()>& make_plan) try {
  const Plan plan = make_plan();
  const Verdict verdict = plan.report.verdict();
  const std::string fit =
      verdict == Verdict::kRefuse
          ? "no"
          : fmt::format("{}, {}", verdict == Verdict::kOk ? "yes" : "barely", describe_placement(plan));
  return {plan.weight_bytes,
          fmt::format("{}  {:>10}  {:>9}  {}\n", name, format_size(plan.weight_bytes),
                      verdict == Verdict::kRefuse ? "-" : format_count(plan.max_model_len), fit)};
} catch (const Error& error) {
  return {UINT64_MAX, fmt::format("{}  {:>10}  {:>9}  no: {}\n", name, "-", "-", error.what())};
}

}  // namespace

std::string describe_answer(const Plan& plan) {
  const MemoryReport& report = plan.report;
  if (report.verdict() == Verdict::kRefuse) {
    const std::string& reason = deciding_note(report);
    const bool says_so = reason.find("does not fit") != std::string::npos;
    return fmt::format("{}{}\n", says_so ? "" : "It does not fit. ", reason);
  }
  return fmt::format("It fits {}: {} of weights, and a context of {} tokens.{}\n", describe_placement(plan),
                     format_size(plan.weight_bytes), format_count(plan.max_model_len),
                     report.verdict() == Verdict::kWarn ? " Warning: " + deciding_note(report) : "");
}

std::string tabulate_variants(std::span<const std::string> variants,
                              const std::function<Plan(const std::string& variant)>& plan_for) {
  constexpr std::string_view kHeading = "Quantisation";
  size_t width = kHeading.size();
  for (const std::string& variant : variants) width = std::max(width, variant.size());
  std::vector<VariantRow> rows(variants.size());
  std::ranges::transform(variants, rows.begin(), [&](const std::string& variant) {
    return row_for_variant(fmt::format("{:<{}}", variant, width), [&] { return plan_for(variant); });
  });
  std::ranges::stable_sort(rows, {}, &VariantRow::weight_bytes);
  std::string table = fmt::format("{:<{}}  {:>10}  {:>9}  Fits\n", kHeading, width, "Weights", "Context");
  for (const VariantRow& row : rows) table += row.text;
  return table;
}

}  // namespace stoker::cli
