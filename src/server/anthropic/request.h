#pragma once

#include "server/conversation.h"

namespace stoker::api::anthropic {

Conversation read_conversation(const Field& body);

}  // namespace stoker::api::anthropic
