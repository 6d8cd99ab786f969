#pragma once

#include <optional>
#include <string_view>

#include "text/grammar/languages.h"

namespace stoker::grammar {

// The strings in which an ECMAScript regular expression finds a match, as JSON Schema's `pattern` means it.
// Throws Unenforceable for a malformed one, and for back references, look-behinds, word boundaries and flags.
Language pattern_language(Languages& languages, std::string_view pattern);

// Strings of a JSON Schema `format`, though not every rare form of it; nothing for an unknown name.
std::optional<Language> format_language(Languages& languages, std::string_view format);

}  // namespace stoker::grammar
