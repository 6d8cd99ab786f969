#include "hub/downloads.h"

#include <algorithm>
#include <map>
#include <optional>

#include <fmt/format.h>

#include "base/error.h"
#include "base/log.h"
#include "base/secrets.h"
#include "formats/gguf_names.h"
#include "formats/model_folder.h"
#include "hub/cached_repository.h"
#include "hub/companions.h"
#include "hub/environment.h"
#include "hub/selection.h"

namespace stoker {
namespace {

namespace fs = std::filesystem;

// Links count as the files that they point to.
std::set<fs::path> files_below(const fs::path& folder) {
  std::set<fs::path> files;
  std::error_code absent;
  for (const auto& entry : fs::recursive_directory_iterator(folder, absent)) {
    if (entry.is_regular_file(absent)) files.insert(entry.path());
  }
  return files;
}

std::set<fs::path> contents_of(const std::set<fs::path>& files) {
  std::set<fs::path> contents;
  for (const fs::path& file : files) contents.insert(fs::canonical(file));
  return contents;
}

uint64_t content_bytes(const std::set<fs::path>& files) {
  uint64_t bytes = 0;
  for (const fs::path& content : contents_of(files)) bytes += fs::file_size(content);
  return bytes;
}

// Where a file of a snapshot is kept. That may be a link again: huggingface_hub keeps large files in a store
// for all repositories, and counts these links to know when it may free one.
fs::path blob_of(const fs::path& file) {
  const fs::path target = fs::is_symlink(file) ? file.parent_path() / fs::read_symlink(file) : file;
  return fs::canonical(target.parent_path()) / target.filename();
}

bool means_file(const HubName& name, const std::set<std::string>& listing, const std::string& file) try {
  return choose_model(name, listing) == file;
} catch (const Error&) {
  return false;
}

// The shortest end of a GGUF's name that tells it from the repository's others, such as "Q4_K_M".
std::string variant_for(const std::string& file, HubName name, const std::set<std::string>& listing) {
  const std::string stem = gguf_stem(file);
  for (size_t start = stem.size(); start-- > 0;) {
    if (start > 0 && std::string_view("-./").find(stem[start - 1]) == std::string_view::npos) continue;
    name.variant = stem.substr(start);
    if (means_file(name, listing, file)) return name.variant;
  }
  return file;
}

class RepositoryScan {
 public:
  RepositoryScan(fs::path folder, std::string repository)
      : folder_(std::move(folder)), repository_(std::move(repository)) {}

  std::vector<Download> run() {
    for (const fs::path& ref : files_below(folder_ / "refs"))
      add_revision(ref.lexically_relative(folder_ / "refs"));
    std::vector<fs::path> unnamed;  // Pinned by their commit, or interrupted before a branch pointed to them.
    std::error_code absent;
    for (const auto& snapshot : fs::directory_iterator(folder_ / "snapshots", absent)) {
      if (!named_commits_.contains(snapshot.path().filename())) unnamed.push_back(snapshot.path());
    }
    for (const fs::path& snapshot : unnamed) add_revision(snapshot.filename());
    add_interrupted(unnamed);
    for (Download& download : found_) download.bytes = content_bytes(download.files);
    return std::move(found_);
  }

 private:
  void add_revision(const std::string& revision) {
    const CachedRepository cache(folder_.parent_path(), repository_, revision);
    const std::string prefix = revision == "main" ? repository_ : repository_ + "@" + revision;
    std::map<std::string, Download> by_file;
    for (const std::string& commit : cache.commits_of_revision()) {
      named_commits_.insert(commit);
      const std::set<std::string> present = cache.files(commit);
      const std::set<std::string> listing = cache.listing(commit).value_or(present);
      std::vector<std::string> models = gguf_models_among(present);
      if (has_safetensors_model(present)) models.emplace_back(kConfigFile);
      for (const std::string& chosen : models) {
        std::optional<Download> download = gather(chosen, cache.snapshot(commit), present);
        if (!download) continue;
        const HubName bare{repository_};
        download->name = holds_weights(chosen) ? prefix + ":" + variant_for(chosen, bare, listing) : prefix;
        download->short_name = means_file(bare, listing, chosen) ? prefix : download->name;
        for (const auto find_companions : {draft_heads_in_repository, projectors_in_repository}) {
          for (const std::string& file : find_companions(chosen, listing)) {
            std::optional<Download> whole = gather(file, cache.snapshot(commit), present);
            if (whole) download->companions.merge(whole->files);
          }
        }
        Download& known = by_file.try_emplace(chosen, *download).first->second;
        known.files.merge(download->files);
        known.files.insert(download->companions.begin(), download->companions.end());
        known.companions.merge(download->companions);
      }
    }
    for (auto& [file, download] : by_file) found_.push_back(std::move(download));
  }

  // Nothing unless all of the model's files are there.
  std::optional<Download> gather(const std::string& chosen, const fs::path& snapshot,
                                 const std::set<std::string>& present) const try {
    Download download{.repository = folder_};
    download.path = gather_model(chosen, present, [&](const std::string& file) {
      if (!present.contains(file)) fail("{} is missing.", file);
      return *download.files.insert(snapshot / file).first;
    });
    return download;
  } catch (const Error& error) {
    log::debug("{} holds no whole model: {}", snapshot.string(), error.what());
    return std::nullopt;
  }

  void add_interrupted(const std::vector<fs::path>& unnamed_snapshots) {
    Download rest{.name = repository_, .short_name = repository_, .repository = folder_};
    for (const fs::path& blob : files_below(folder_ / "blobs")) {
      if (blob.extension() == ".incomplete") rest.files.insert(blob);
    }
    if (rest.files.empty()) return;
    for (const fs::path& snapshot : unnamed_snapshots) rest.files.merge(files_below(snapshot));
    for (const Download& whole : found_) {
      for (const fs::path& file : whole.files) rest.files.erase(file);
    }
    found_.push_back(std::move(rest));
  }

  fs::path folder_;
  std::string repository_;
  std::set<std::string> named_commits_;
  std::vector<Download> found_;
};

// "org/name" for "models--org--name".
std::optional<std::string> repository_in(std::string folder_name) {
  constexpr std::string_view kPrefix = "models--";
  if (!folder_name.starts_with(kPrefix)) return std::nullopt;
  folder_name.erase(0, kPrefix.size());
  const size_t dashes = folder_name.find("--");
  if (dashes == std::string::npos) return std::nullopt;
  return folder_name.replace(dashes, 2, "/");
}

// Whether a variant, however it is spelled, picks this download among the GGUF files of its revision.
bool has_variant(const Download& download, const HubName& name, const std::vector<Download>& all) {
  const auto file_of = [&](const Download& each) {
    const std::string within = each.path.lexically_relative(each.repository / "snapshots");
    return within.substr(within.find('/') + 1);
  };
  const std::string prefix = name.repository + (name.revision == "main" ? "" : "@" + name.revision) + ":";
  std::set<std::string> files;
  for (const Download& each : all) {
    if (each.name.starts_with(prefix)) files.insert(file_of(each));
  }
  return download.name.starts_with(prefix) && means_file(name, files, file_of(download));
}

// A draft head or a vision encoder goes with the last of the quantisations that it serves.
std::set<fs::path> files_to_remove(const Download& download) {
  std::set<fs::path> files = download.files;
  if (download.companions.empty()) return files;
  const std::string repository = repository_in(download.repository.filename()).value();
  for (const Download& other : RepositoryScan(download.repository, repository).run()) {
    if (other.path == download.path) continue;
    for (const fs::path& companion : other.companions) files.erase(companion);
  }
  return files;
}

}  // namespace

std::vector<Download> list_downloads() try {
  const fs::path cache = HubEnvironment::read().cache;
  std::vector<Download> all;
  if (!fs::exists(cache)) return all;
  for (const auto& folder : fs::directory_iterator(cache)) {
    if (const auto repository = repository_in(folder.path().filename()))
      std::ranges::move(RepositoryScan(folder.path(), *repository).run(), std::back_inserter(all));
  }
  std::ranges::stable_sort(all, {}, &Download::name);
  return all;
} catch (const fs::filesystem_error& error) {
  fail("cannot read {}: {}.", error.path1().string(), error.code().message());
}

Download find_download(const std::string& model) {
  const std::optional<HubName> name = HubName::parse(model);
  if (!name) fail("{} is no repo id. `stoker list` names the downloaded models.", mask_secrets(model));
  const std::vector<Download> all = list_downloads();
  const std::string bare = name->repository + (name->revision == "main" ? "" : "@" + name->revision);
  const Download* found = nullptr;
  std::vector<std::string> related;
  for (const Download& download : all) {
    if (download.name.substr(0, download.name.find_first_of("@:")) != name->repository) continue;
    related.push_back(download.name);
    const bool matches =
        name->variant.empty() ? download.short_name == bare : has_variant(download, *name, all);
    // What an interrupted download has left goes first, since it is worth the least.
    if (matches && (found == nullptr || !download.is_complete())) found = &download;
  }
  if (found != nullptr) return *found;
  if (related.empty()) fail("{} has not been downloaded. `stoker list` names the models that have.", model);
  fail("{} is none of the downloads of that repository: {}.", model, fmt::join(related, ", "));
}

uint64_t remove_download(const Download& download) try {
  const fs::path folder = fs::canonical(download.repository);
  const std::set<fs::path> files = files_to_remove(download);
  std::set<fs::path> kept = files_below(download.repository / "snapshots");
  for (const fs::path& file : files) kept.erase(file);
  const std::set<fs::path> shared = contents_of(kept);

  // A link, to a file or to a whole snapshot, may lead out of the cache, to what is the user's own.
  const auto is_inside = [&](const fs::path& path) {
    return *fs::canonical(path.parent_path()).lexically_relative(folder).begin() != "..";
  };
  std::set<fs::path> blobs;
  for (const fs::path& file : files) {
    if (!shared.contains(fs::canonical(file)) && is_inside(blob_of(file))) blobs.insert(blob_of(file));
  }

  uint64_t freed = 0;
  for (const fs::path& blob : blobs) {
    if (!fs::is_symlink(blob)) freed += fs::file_size(blob);
    fs::remove(blob);
  }
  for (const fs::path& file : files) {
    if (is_inside(file)) fs::remove(file);
  }
  if (kept.empty() && files_below(folder / "blobs").empty()) fs::remove_all(download.repository);
  return freed;
} catch (const fs::filesystem_error& error) {
  fail("cannot remove {}: {}.", error.path1().string(), error.code().message());
}

}  // namespace stoker
