#include "hub/resolve.h"

#include "base/log.h"
#include "hub/cached_repository.h"
#include "hub/download.h"
#include "hub/environment.h"
#include "hub/headers.h"
#include "hub/remote_repository.h"
#include "hub/selection.h"

namespace stoker {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail_to_reach(const HubName& name, const NetworkError& error) {
  fail("cannot get {} from the hub. Check the network and HF_ENDPOINT, or give a path. The cause: {}",
       name.repository, error.what());
}

fs::path fetch_latest(const HubName& name, const HubEnvironment& environment,
                      const CachedRepository& cache) try {
  const RemoteRepository remote(environment, name.repository);
  fs::path model = gather_model(name, remote.files(), [&](const std::string& file) {
    fs::path path = cache.snapshot(remote.commit()) / file;
    if (!fs::exists(path)) {
      const RemoteFile described = remote.describe(file);
      download_blob(remote, described, cache, environment.show_progress);
      cache.link(remote.commit(), file, described.etag);
    }
    return path;
  });
  cache.set_main(remote.commit());  // Last, so that the branch never points to half a model.
  return model;
} catch (const NetworkError& error) {
  fail_to_reach(name, error);
} catch (const fs::filesystem_error& error) {
  fail("cannot write {}: {}. Set HF_HOME to a folder that is writable and has room.", error.path1().string(),
       error.code().message());
}

std::optional<fs::path> find_cached(const HubName& name, const CachedRepository& cache) {
  for (const std::string& commit : cache.commits()) {
    try {
      const std::set<std::string> files = cache.files(commit);
      return gather_model(name, files, [&](const std::string& file) {
        if (!files.contains(file)) fail("{} is missing.", file);
        return cache.snapshot(commit) / file;
      });
    } catch (const std::runtime_error& error) {
      log::debug("the cached snapshot {} will not do: {}", commit, error.what());
    }
  }
  return std::nullopt;
}

// `from_hub` gets the model from the hub, and is called only for a hub name. Otherwise a path is the result.
template <typename Result>
Result locate_model(const std::string& model, const auto& from_hub) {
  std::error_code unreadable;
  const std::optional<HubName> name = HubName::parse(model);
  if (!name || fs::exists(model, unreadable)) return Result(model);

  const HubEnvironment environment = HubEnvironment::read();
  const CachedRepository cache(environment.cache, name->repository);
  if (environment.offline) {
    if (const auto cached = find_cached(*name, cache)) return Result(*cached);
    fail(
        "{} is neither a path here nor complete in the cache at {}, and HF_HUB_OFFLINE is set. Unset it to "
        "download the model.",
        model, environment.cache.string());
  }
  try {
    return from_hub(*name, environment, cache);
  } catch (const Error& error) {
    const auto cached = find_cached(*name, cache);
    if (!cached) throw;
    log::warning("using the cached copy of {}: {}", model, error.what());
    return Result(*cached);
  }
}

}  // namespace

fs::path resolve_model(const std::string& model) { return locate_model<fs::path>(model, fetch_latest); }

Checkpoint open_headers(const std::string& model) {
  return locate_model<Checkpoint>(model, [](const HubName& name, const HubEnvironment& environment, auto&) {
    try {
      return fetch_headers(name, RemoteRepository(environment, name.repository));
    } catch (const NetworkError& error) {
      fail_to_reach(name, error);
    }
  });
}

}  // namespace stoker
