#include "hub/resolve.h"

#include <algorithm>
#include <utility>

#include "base/log.h"
#include "base/secrets.h"
#include "formats/model_file.h"
#include "formats/model_folder.h"
#include "hub/cached_repository.h"
#include "hub/companions.h"
#include "hub/download.h"
#include "hub/environment.h"
#include "hub/headers.h"
#include "hub/remote_repository.h"
#include "hub/selection.h"

namespace stoker {
namespace {

namespace fs = std::filesystem;

// How long to wait out the hub's rate limit before a cached copy is used instead.
constexpr Seconds kPatienceWithCachedCopy{15};

// A kind of file that is published beside a GGUF model, which runs without it too.
struct Companion {
  std::string_view name;
  std::vector<std::string> (*in_repository)(const std::string& model, const std::set<std::string>& listing);
  std::optional<fs::path> (*find_local)(const fs::path& model);
};

constexpr Companion kDraftHead{"draft head", draft_heads_in_repository, find_local_draft_head};
constexpr Companion kProjector{"vision encoder", projectors_in_repository, find_local_projector};

// One Hugging Face repo id, on its way to local files.
class HubModel {
 public:
  HubModel(std::string text, HubName name)
      : text_(std::move(text)),
        name_(std::move(name)),
        cache_(environment_.cache, name_.repository, name_.revision) {}

  // `from_hub` makes the result from the repository and the chosen model. If the hub is not to be asked or
  // fails, the result is made from the path of a cached copy.
  template <typename Result>
  Result locate(
      const std::function<Result(const RemoteRepository&, const std::string& chosen)>& from_hub) const {
    std::optional<fs::path> cached = find_cached(std::nullopt);
    if (environment_.offline && !cached) fail_offline();
    if (environment_.offline) return Result(*cached);
    try {
      const RemoteRepository remote(environment_, name_.repository, name_.revision,
                                    cached ? kPatienceWithCachedCopy : RemoteRepository::kUsualPatience);
      const std::string chosen = choose_model(name_, remote.files());
      cached.reset();  // It may be another file than the name means now.
      check_side_files(chosen, remote.files());
      cached = find_cached(chosen);
      return from_hub(remote, chosen);
    } catch (const NetworkError& error) {
      if (!cached) {
        fail("cannot get {} from the hub. Check the network and HF_ENDPOINT, or give a path. The cause: {}",
             name_.repository, error.what());
      }
      warn_of_fallback(*cached, error);
    } catch (const Error& error) {
      if (!cached) throw;
      warn_of_fallback(*cached, error);
    }
    return Result(*cached);
  }

  fs::path download(const RemoteRepository& remote, const std::string& chosen, HeaderCheck check_first) const
      try {
    fs::path model = download_files(remote, chosen, std::move(check_first));
    // Last, so that the branch never points to half a model.
    cache_.set_head(remote.commit(), remote.files());
    if (holds_weights(chosen)) log::info("{} is the file {}.", text_, excerpt(chosen));
    return model;
  } catch (const fs::filesystem_error& error) {
    fail_to_write(error);
  }

  std::optional<fs::path> download_companion(const Companion& kind, const HeaderCheck& check_first) const
      try {
    // resolve_model has just brought the cache's listing up to date, so most starts need not ask again.
    if (const std::optional<std::set<std::string>> listing = latest_cached_listing()) {
      const std::vector<std::string> candidates = companions(kind, *listing);
      if (candidates.empty()) return std::nullopt;
      const std::string commit = cache_.commits_of_revision().front();
      if (const auto file = first_cached(candidates, commit)) return cache_.snapshot(commit) / *file;
    }
    return locate_companion<fs::path>(kind, [&](const RemoteRepository& remote, const std::string& file) {
      return download_files(remote, file, check_first);
    });
  } catch (const fs::filesystem_error& error) {
    fail_to_write(error);
  }

  // As `locate`, with nothing as the result if the model has no such companion.
  template <typename Result>
  std::optional<Result> locate_companion(
      const Companion& kind,
      const std::function<Result(const RemoteRepository&, const std::string& file)>& from_hub) const {
    const std::optional<fs::path> cached = find_cached_companion(kind);
    if (environment_.offline && !cached) {
      if (companions(kind, latest_cached_listing().value_or(std::set<std::string>())).empty())
        return std::nullopt;
      fail("the cache lacks it, and HF_HUB_OFFLINE is set. Unset that once to download it.");
    }
    if (environment_.offline) return Result(*cached);
    try {
      const RemoteRepository remote(environment_, name_.repository, name_.revision, kPatienceWithCachedCopy);
      const std::vector<std::string> candidates = companions(kind, remote.files());
      if (candidates.empty()) return std::nullopt;
      // One that the user has downloaded will do.
      return from_hub(remote, first_cached(candidates, remote.commit()).value_or(candidates.front()));
    } catch (const Error& error) {
      if (!cached) throw;
      warn_of_fallback(*cached, error);
    }
    return Result(*cached);
  }

  std::vector<std::string> variants() const try {
    if (!name_.variant.empty() || environment_.offline) return {};
    return variants_among(
        RemoteRepository(environment_, name_.repository, name_.revision, kPatienceWithCachedCopy).files());
  } catch (const Error&) {
    return {};  // Opening the model then reports the failure, or takes a cached copy.
  }

 private:
  fs::path download_files(const RemoteRepository& remote, const std::string& chosen,
                          HeaderCheck check_first) const {
    const fs::path snapshot = cache_.snapshot(remote.commit());
    return gather_model(chosen, remote.files(), [&](const std::string& file) {
      if (fs::exists(snapshot / file)) return snapshot / file;
      const RemoteFile described = remote.describe(file);
      if (check_first && holds_weights(file) && !fs::exists(cache_.blob(described.etag))) {
        check_headers(remote, chosen, snapshot, std::exchange(check_first, nullptr));
      }
      download_blob(remote, described, cache_, environment_.show_progress);
      cache_.link(remote.commit(), file, described.etag);
      return snapshot / file;
    });
  }

  // None if the name means no model among these files.
  std::vector<std::string> companions(const Companion& kind, const std::set<std::string>& listing) const try {
    return kind.in_repository(choose_model(name_, listing), listing);
  } catch (const Error&) {
    return {};
  }

  std::optional<std::set<std::string>> latest_cached_listing() const {
    const std::vector<std::string> commits = cache_.commits_of_revision();
    return commits.empty() ? std::nullopt : cache_.listing(commits.front());
  }

  // The first of these GGUFs that the snapshot holds with all its splits.
  std::optional<std::string> first_cached(const std::vector<std::string>& ggufs,
                                          const std::string& commit) const {
    for (const std::string& gguf : ggufs) {
      bool is_whole = true;
      gather_model(gguf, {}, [&](const std::string& file) {
        is_whole = is_whole && fs::exists(cache_.snapshot(commit) / file);
        return file;
      });
      if (is_whole) return gguf;
    }
    return std::nullopt;
  }

  std::optional<fs::path> find_cached_companion(const Companion& kind) const {
    for (const std::string& commit : cache_.commits_of_revision()) {
      const std::set<std::string> listing = cache_.listing(commit).value_or(cache_.files(commit));
      if (const auto file = first_cached(companions(kind, listing), commit))
        return cache_.snapshot(commit) / *file;
    }
    return std::nullopt;
  }

  [[noreturn]] static void fail_to_write(const fs::filesystem_error& error) {
    fail("cannot write {}: {}. Set HF_HOME to a folder that is writable and has room.",
         error.path1().string(), error.code().message());
  }

  // By the listing, since such files are not downloaded.
  void check_side_files(const std::string& chosen, const std::set<std::string>& listing) const {
    if (!holds_weights(chosen)) refuse_unsupported_side_files(name_.repository, listing);
  }

  // Unless `chosen` says what the name means now, it means what it did when the main branch was last seen.
  std::optional<fs::path> find_cached(std::optional<std::string> chosen) const {
    for (const std::string& commit : cache_.commits_of_revision()) {
      try {
        const std::optional<std::set<std::string>> listing = cache_.listing(commit);
        const std::set<std::string> present = cache_.files(commit);
        if (!chosen)
          chosen = listing ? choose_model(name_, *listing) : choose_model_among_some(name_, present);
        if (listing) check_side_files(*chosen, *listing);
        return gather_model(*chosen, listing.value_or(present), [&](const std::string& file) {
          // Earlier versions did not download the processor's files, and the model must still start offline.
          if (!present.contains(file) && std::ranges::count(kProcessorFiles, file) == 0)
            fail("{} is missing.", file);
          return cache_.snapshot(commit) / file;
        });
      } catch (const std::runtime_error& error) {
        log::debug("the cached snapshot {} will not do: {}", commit, error.what());
      }
    }
    return std::nullopt;
  }

  [[noreturn]] void fail_offline() const {
    fail(
        "{} is no path here, the cache at {} has no complete copy of what it means on the {} branch, and "
        "HF_HUB_OFFLINE is set. Unset it to download the model, or name a cached file: by {}:VARIANT, or by "
        "its "
        "path.",
        text_, environment_.cache.string(), name_.revision, name_.repository);
  }

  void warn_of_fallback(const fs::path& cached, const Error& error) const {
    log::warning("using the cached copy of {}, {}: {}", text_, cached.string(), error.what());
  }

  std::string text_;
  HubName name_;
  HubEnvironment environment_ = HubEnvironment::read();
  CachedRepository cache_;
};

// Nothing if `model` is to be taken as a path.
std::optional<HubModel> as_hub_model(const std::string& model) {
  std::error_code unreadable;
  if (fs::exists(model, unreadable)) return std::nullopt;
  const std::optional<HubName> name = HubName::parse(model);
  if (!name && model.find("://") != std::string::npos) {
    fail(
        "{} is not the plain address of a model on the hub. Write org/name, and put any token in HF_TOKEN; "
        "or "
        "download the file and give its path.",
        mask_secrets(model));
  }
  return name ? std::optional(HubModel(model, *name)) : std::nullopt;
}

std::nullopt_t warn_of_missing(const Companion& kind, const std::string& model,
                               const std::runtime_error& error) {
  log::warning("going on without the {} of {}: {}", kind.name, mask_secrets(model), error.what());
  return std::nullopt;
}

std::optional<fs::path> resolve_companion(const Companion& kind, const std::string& model,
                                          const HeaderCheck& check_first) try {
  const std::optional<HubModel> hub = as_hub_model(model);
  return hub ? hub->download_companion(kind, check_first) : kind.find_local(model);
} catch (const std::runtime_error& error) {
  return warn_of_missing(kind, model, error);
}

std::optional<Checkpoint> open_companion_headers(const Companion& kind, const std::string& model) try {
  if (const std::optional<HubModel> hub = as_hub_model(model))
    return hub->locate_companion<Checkpoint>(kind, fetch_headers);
  const std::optional<fs::path> file = kind.find_local(model);
  if (!file) return std::nullopt;
  return Checkpoint(*file);
} catch (const std::runtime_error& error) {
  return warn_of_missing(kind, model, error);
}

}  // namespace

fs::path resolve_model(const std::string& model, const HeaderCheck& check_first) {
  const std::optional<HubModel> hub = as_hub_model(model);
  if (!hub) return model;
  return hub->locate<fs::path>([&](const RemoteRepository& remote, const std::string& chosen) {
    return hub->download(remote, chosen, check_first);
  });
}

std::vector<std::string> list_variants(const std::string& model) {
  const std::optional<HubModel> hub = as_hub_model(model);
  return hub ? hub->variants() : std::vector<std::string>();
}

Checkpoint open_headers(const std::string& model) {
  const std::optional<HubModel> hub = as_hub_model(model);
  return hub ? hub->locate<Checkpoint>(fetch_headers) : Checkpoint(model);
}

std::optional<fs::path> resolve_draft_head(const std::string& model) {
  return resolve_companion(kDraftHead, model, /*check_first=*/nullptr);
}

std::optional<Checkpoint> open_draft_head_headers(const std::string& model) {
  return open_companion_headers(kDraftHead, model);
}

std::optional<fs::path> resolve_projector(const std::string& model, const HeaderCheck& check_first) {
  return resolve_companion(kProjector, model, check_first);
}

std::optional<Checkpoint> open_projector_headers(const std::string& model) {
  return open_companion_headers(kProjector, model);
}

}  // namespace stoker
