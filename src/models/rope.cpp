#include "models/rope.h"

#include <algorithm>
#include <climits>
#include <cmath>
#include <numbers>

#include "base/error.h"

namespace stoker {
namespace {

constexpr double kFullTurn = 2 * std::numbers::pi;
constexpr std::string_view kFullLayers = "full_attention";
constexpr std::string_view kWindowLayers = "sliding_attention";
constexpr double kYarnFastTurns = 32;
constexpr double kYarnSlowTurns = 1;

// Peng et al., "YaRN: Efficient Context Window Extension of Large Language Models".
struct Yarn {
  double factor;
  int original_context;
  double fast_turns;  // Pairs that turn more often than this in the original context keep their frequency.
  double slow_turns;  // Pairs that turn less often are slowed by the whole factor.
  bool whole_pairs;   // Whether the ramp between the two starts and ends at whole pairs.
  double magnitude;
};

double yarn_magnitude(double factor, double weight = 1) {
  return factor <= 1 ? 1 : 1 + 0.1 * weight * std::log(factor);
}

class RopeBuilder {
 public:
  RopeBuilder(int rotated, double theta, int context)
      : theta_(theta), context_(context), frequencies_(rotated / 2) {
    for (int pair = 0; pair < pairs(); ++pair) frequencies_[pair] = std::pow(theta, -1.0 * pair / pairs());
  }

  void scale_linearly(double factor) {
    for (double& frequency : frequencies_) frequency /= factor;
  }

  void scale_each(const std::vector<float>& factors) {
    for (int pair = 0; pair < pairs(); ++pair) frequencies_[pair] /= factors[pair];
  }

  void scale_as_llama3(double factor, int original_context, double slow_turns, double fast_turns) {
    for (double& frequency : frequencies_) {
      const double turns = original_context * frequency / kFullTurn;
      const double kept =
          turns >= fast_turns ? 1 : std::max(0.0, (turns - slow_turns) / (fast_turns - slow_turns));
      frequency = std::lerp(frequency / factor, frequency, kept);
    }
  }

  void scale_as_yarn(const Yarn& yarn) {
    const auto pair_with = [&](double turns) {
      return pairs() * std::log(yarn.original_context / (turns * kFullTurn)) / std::log(theta_);
    };
    const double fast = pair_with(yarn.fast_turns);
    const double slow = pair_with(yarn.slow_turns);
    const double first = std::max(yarn.whole_pairs ? std::floor(fast) : fast, 0.0);
    const double last = std::min(yarn.whole_pairs ? std::ceil(slow) : slow, 2.0 * pairs() - 1);
    for (int pair = 0; pair < pairs(); ++pair) {
      const double slowed = std::clamp((pair - first) / (first == last ? 0.001 : last - first), 0.0, 1.0);
      frequencies_[pair] = std::lerp(frequencies_[pair], frequencies_[pair] / yarn.factor, slowed);
    }
    magnitude_ *= yarn.magnitude;
    // Qwen's instructions add YaRN to a config and leave its maximum length as it was.
    context_ = static_cast<int>(std::clamp<double>(yarn.original_context * yarn.factor, context_, INT_MAX));
  }

  // The slower pairs keep their places in the head, but do not turn.
  void rotate_only(double share) {
    std::fill(frequencies_.begin() + static_cast<int>(share * pairs()), frequencies_.end(), 0.0);
  }

  void magnify(double factor) { magnitude_ *= factor; }

  // By time, row and column. Time takes whatever pairs the others leave.
  void share_out(const std::vector<int>& sections) {
    if (sections.size() >= 3)
      sections_ = {std::clamp(sections[1], 0, pairs()), std::clamp(sections[2], 0, pairs())};
  }

  int context() const { return context_; }

  RopeSpec finish(RopePairing pairing) const {
    RopeSpec rope{
        {frequencies_.begin(), frequencies_.end()}, static_cast<float>(magnitude_), pairing, sections_};
    if (!std::ranges::all_of(rope.frequencies, [](float frequency) { return std::isfinite(frequency); })) {
      fail(
          "the model's RoPE settings give frequencies that are not numbers. Correct them, or use another "
          "model.");
    }
    return rope;
  }

 private:
  int pairs() const { return static_cast<int>(frequencies_.size()); }

  double theta_;
  int context_;
  std::vector<double> frequencies_;
  double magnitude_ = 1;
  RopeSections sections_{.rows = 11, .columns = 10};  // As transformers assumes for Qwen3.5.
};

void refuse_unless_one(Settings& settings, std::string_view key) {
  if (settings.find_number(key, 0, INT_MAX).value_or(1) != 1) settings.refuse(key);
}

// As in transformers, 0 stands for the default.
double read_turns(Settings& settings, std::string_view key, double usual) {
  const double turns = settings.find_number(key, 0, INT_MAX).value_or(0);
  return turns == 0 ? usual : turns;
}

Yarn read_config_yarn(Settings& scaling, int context, int original_context) {
  refuse_unless_one(scaling, "extrapolation_factor");
  scaling.ignore("attn_factor");  // Some models state it, but transformers and llama.cpp do not apply it.
  const double factor = scaling.find_number("factor").value_or(1.0 * context / original_context);
  const double weight = scaling.find_number("mscale", 0, INT_MAX).value_or(0);
  const double weight_of_all = scaling.find_number("mscale_all_dim", 0, INT_MAX).value_or(0);
  const double magnitude = weight != 0 && weight_of_all != 0
                               ? yarn_magnitude(factor, weight) / yarn_magnitude(factor, weight_of_all)
                               : yarn_magnitude(factor);
  return {.factor = factor,
          .original_context = original_context,
          .fast_turns = read_turns(scaling, "beta_fast", kYarnFastTurns),
          .slow_turns = read_turns(scaling, "beta_slow", kYarnSlowTurns),
          .whole_pairs = scaling.find_flag("truncate").value_or(true),
          .magnitude = scaling.find_number("attention_factor").value_or(magnitude)};
}

int read_rotated_dimensions(Settings& config, std::optional<Settings>& scaling, int head_dim,
                            const DecoderDefaults& defaults) {
  constexpr std::string_view kShare = "partial_rotary_factor";
  if (!defaults.rotated_share) {
    refuse_unless_one(config, kShare);
    if (scaling) refuse_unless_one(*scaling, kShare);
    return head_dim;
  }
  Settings& holder = scaling && scaling->mentions(kShare) ? *scaling : config;
  const int rotated =
      static_cast<int>(head_dim * holder.find_number(kShare, 0, 1).value_or(*defaults.rotated_share));
  if (rotated == 0 || rotated % 2 != 0) holder.reject(kShare, "a share of a head that has whole pairs");
  return rotated;
}

// transformers 5 writes rope_parameters. Older instructions say to add rope_scaling, which replaces all of
// it, so that the model would silently lose its RoPE base.
std::optional<Settings> find_rope_object(Settings& config, double theta) {
  std::optional<Settings> scaling = config.find_object("rope_scaling");
  std::optional<Settings> parameters = config.find_object("rope_parameters");
  if (scaling && parameters) {
    const double used_theta = scaling->find_number("rope_theta").value_or(theta);
    if (parameters->find_number("rope_theta").value_or(used_theta) != used_theta) {
      config.reject("rope_scaling", "merged into rope_parameters, whose rope_theta it would otherwise hide");
    }
  }
  return scaling ? scaling : parameters;
}

// A family with two RoPEs has an object in rope_parameters for each type of layer. In older files,
// rope_scaling is that of the layers with full attention.
std::optional<Settings> find_rope_object_of(Settings& config, std::string_view layer_type) {
  std::optional<Settings> scaling = config.find_object("rope_scaling");
  std::optional<Settings> parameters = config.find_object("rope_parameters");
  if (!parameters) return layer_type == kFullLayers ? scaling : std::nullopt;
  if (scaling) config.reject("rope_scaling", "merged into rope_parameters");
  parameters->ignore(kFullLayers);
  parameters->ignore(kWindowLayers);
  parameters->refuse_unread_if_on();
  return parameters->find_object(layer_type);
}

RopeBuilder read_config_rope(Settings& config, std::optional<Settings> scaling, double theta, int head_dim,
                             const DecoderDefaults& defaults) {
  const int context = config.count("max_position_embeddings", defaults.context_length);
  config.refuse_if_on("rope_interleaved");
  if (!scaling) return {read_rotated_dimensions(config, scaling, head_dim, defaults), theta, context};

  const std::string_view kind_key = scaling->mentions("rope_type") ? "rope_type" : "type";
  const std::string kind = scaling->find_text(kind_key).value_or("default");
  const int rotated =
      kind == "proportional" ? head_dim : read_rotated_dimensions(config, scaling, head_dim, defaults);
  RopeBuilder rope(rotated, scaling->find_number("rope_theta").value_or(theta), context);
  constexpr std::string_view kOriginal = "original_max_position_embeddings";
  const int original_context =
      config.find_count(kOriginal).value_or(scaling->find_count(kOriginal).value_or(context));
  if (kind == "linear") {
    rope.scale_linearly(scaling->number("factor"));
  } else if (kind == "llama3") {
    rope.scale_as_llama3(scaling->number("factor"), original_context, scaling->number("low_freq_factor"),
                         scaling->number("high_freq_factor"));
  } else if (kind == "yarn") {
    rope.scale_as_yarn(read_config_yarn(*scaling, context, original_context));
  } else if (kind == "proportional") {
    rope.rotate_only(scaling->find_number("partial_rotary_factor", 0, 1).value_or(1));
    rope.scale_linearly(scaling->find_number("factor").value_or(1));
  } else if (kind != "default") {
    scaling->refuse(kind_key);
  }
  if (defaults.rotated_share) {
    rope.share_out(scaling->find_integers("mrope_section"));
    scaling->ignore("mrope_interleaved");  // transformers interleaves them, whatever this says.
  }
  scaling->ignore("type");
  scaling->ignore("finetuned");
  scaling->refuse_unread_if_on();
  return rope;
}

Yarn read_gguf_yarn(Settings& settings, double factor, int original_context, bool truncates) {
  constexpr std::string_view kExtrapolation = "rope.scaling.yarn_ext_factor";
  const double extrapolation = settings.find_number(kExtrapolation, -1, INT_MAX).value_or(1);
  if (extrapolation >= 0 && extrapolation != 1) settings.refuse(kExtrapolation);  // Negative means unset.

  // The converter writes either of two settings under this key. attention_factor is the magnitude itself,
  // which sharpens attention and so is above 1. attn_factor has no effect, and models state it as 1 or less.
  const double stated = settings.find_number("rope.scaling.yarn_attn_factor", -1, INT_MAX).value_or(1);
  return {.factor = factor,
          .original_context = original_context,
          .fast_turns = read_turns(settings, "rope.scaling.yarn_beta_fast", kYarnFastTurns),
          .slow_turns = read_turns(settings, "rope.scaling.yarn_beta_slow", kYarnSlowTurns),
          .whole_pairs = settings.find_flag("rope.scaling.yarn_truncate").value_or(truncates),
          .magnitude = stated > 1 ? stated : yarn_magnitude(factor)};
}

RopeBuilder read_gguf_rope(ModelSource& source, int head_dim, const DecoderDefaults& defaults) {
  Settings& settings = source.settings();
  const int context = settings.count("context_length");
  const int rotated = settings.find_count("rope.dimension_count").value_or(head_dim);
  const bool is_part = defaults.rotated_share && rotated < head_dim && rotated % 2 == 0;
  if (rotated != head_dim && !is_part) settings.refuse("rope.dimension_count");
  if (settings.find_text("rope.section_order").value_or("tyxz") != "tyxz")
    settings.refuse("rope.section_order");
  RopeBuilder rope(rotated, settings.find_number("rope.freq_base").value_or(defaults.rope_theta), context);
  if (defaults.rotated_share) rope.share_out(settings.find_integers("rope.dimension_sections"));

  const std::string kind = settings.find_text("rope.scaling.type").value_or("linear");
  const std::string_view factor_key =
      settings.mentions("rope.scaling.factor") ? "rope.scaling.factor" : "rope.scale_linear";
  settings.ignore("rope.scale_linear");  // The older name, which counts only alone.
  const double stated_factor = settings.find_number(factor_key, 0, INT_MAX).value_or(0);
  const double factor = stated_factor == 0 ? 1 : stated_factor;
  const int original_context = settings.find_count("rope.scaling.original_context_length").value_or(context);
  if (kind == "linear") {
    rope.scale_linearly(factor);
  } else if (kind == "yarn") {
    rope.scale_as_yarn(read_gguf_yarn(settings, factor, original_context, defaults.truncates_yarn));
  } else if (kind != "none") {
    settings.refuse("rope.scaling.type");
  }
  rope.magnify(settings.find_number("rope.scaling.attn_factor").value_or(1));
  settings.ignore("rope.scaling.finetuned");

  constexpr Spelling kLlama3Factors{.gguf = "rope_freqs.weight"};
  if (source.peek(kLlama3Factors) != nullptr)
    rope.scale_each(decode(*source.weight(kLlama3Factors, {rotated / 2})));
  return rope;
}

RopeBuilder read_rope(ModelSource& source, const DecoderShape& shape) {
  if (source.is_gguf()) return read_gguf_rope(source, shape.head_dim, shape.defaults);
  Settings& config = source.settings();
  const double theta = config.find_number("rope_theta").value_or(shape.defaults.rope_theta);
  const bool has_two = shape.defaults.window_rope_theta.has_value();
  return read_config_rope(
      config, has_two ? find_rope_object_of(config, kFullLayers) : find_rope_object(config, theta), theta,
      shape.head_dim, shape.defaults);
}

RopeBuilder read_window_rope(ModelSource& source, const DecoderShape& shape, double usual_theta) {
  Settings& settings = source.settings();
  const double theta = settings.find_number(source.spell({"rope_local_base_freq", "rope.freq_base_swa"}))
                           .value_or(usual_theta);
  const int head_dim = shape.window_heads ? shape.window_heads->head_dim : shape.head_dim;
  if (!source.is_gguf())
    return read_config_rope(settings, find_rope_object_of(settings, kWindowLayers), theta, head_dim,
                            shape.defaults);
  constexpr std::string_view kRotated = "rope.dimension_count_swa";
  if (settings.find_count(kRotated).value_or(head_dim) != head_dim) settings.refuse(kRotated);
  return {head_dim, theta, settings.count("context_length")};
}

}  // namespace

Positions read_positions(ModelSource& source, const DecoderShape& shape) {
  const RopeBuilder rope = read_rope(source, shape);
  const std::optional<double> window_theta = shape.defaults.window_rope_theta;
  const RopeBuilder window_rope = window_theta ? read_window_rope(source, shape, *window_theta) : rope;
  return {rope.finish(shape.pairing), window_rope.finish(shape.pairing), rope.context()};
}

}  // namespace stoker
