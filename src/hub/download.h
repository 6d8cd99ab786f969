#pragma once

#include "hub/cached_repository.h"
#include "hub/remote_repository.h"

namespace stoker {

// Returns once the cache holds the file's blob, whole and with the right checksum. Waits for any other
// process that is downloading it, and resumes what an earlier one left. Throws Error or filesystem_error.
void download_blob(const RemoteRepository& remote, const RemoteFile& file, const CachedRepository& cache,
                   bool show_progress);

}  // namespace stoker
