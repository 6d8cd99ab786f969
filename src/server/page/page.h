#pragma once

#include "net/http_server.h"

namespace stoker::api {

// The answer to GET /: page.html with its style and script inside, under a policy that lets it run nothing
// else and reach only this server.
const HttpResponse& built_in_page();

}  // namespace stoker::api
