#pragma once

#include "formats/checkpoint.h"
#include "hub/remote_repository.h"
#include "hub/selection.h"

namespace stoker {

// A model on the hub, from range requests for its headers. Its weights read as zeros, and it has no side
// files. Leaves nothing on disk. Throws Error.
Checkpoint fetch_headers(const HubName& name, const RemoteRepository& remote);

}  // namespace stoker
