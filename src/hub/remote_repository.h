#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>

#include "hub/environment.h"
#include "net/http_client.h"

namespace stoker {

struct RemoteFile {
  std::string name;
  std::string etag;  // Safe as a file name. The hub's are a SHA-256, or Git's SHA-1 for a small file.
  std::optional<uint64_t> size;
};

// The main branch of a repository on the hub, pinned to the commit that it had when this was made. The token
// goes to the endpoint's origin only. Methods throw NetworkError if trying again may help, and otherwise
// Error.
class RemoteRepository {
 public:
  RemoteRepository(HubEnvironment environment, std::string repository);

  const std::string& commit() const { return commit_; }
  const std::set<std::string>& files() const { return files_; }  // None leads out of a folder.

  RemoteFile describe(const std::string& file) const;

  // Asks for the bytes from `start` up to `end`. The sink sees status 200 if the server sends them all
  // instead.
  void download(const std::string& file, uint64_t start, const BodySink& sink,
                std::optional<uint64_t> end = std::nullopt) const;

 private:
  std::string url_of(const std::string& file) const;
  ClientResponse exchange(ClientRequest request, const BodySink& sink = {}) const;
  [[noreturn]] void fail_with_status(const ClientResponse& response, const std::string& url) const;

  HubEnvironment environment_;
  std::string repository_;
  std::string commit_;
  std::set<std::string> files_;
};

}  // namespace stoker
