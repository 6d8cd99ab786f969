#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "formats/checkpoint.h"

namespace stoker {

// The local path of what a user gave as MODEL, ready for Checkpoint. An existing path is returned as it is.
// "org/name" and "org/name:Q4_K_M" are looked up on the Hugging Face hub, and what the shared cache lacks is
// downloaded, with progress on standard error. The process may be ended at any point: the next call resumes.
// Honours the variables of huggingface_hub (HF_HOME, HF_TOKEN and so on). Throws Error.
//
// Before any weights are downloaded, `check_first` sees the model without them, and may throw Error to refuse
// it.
std::filesystem::path resolve_model(const std::string& model,
                                    const std::function<void(const Checkpoint&)>& check_first = {});

// What may follow "MODEL:", if MODEL is a repository of GGUF files on the hub and names none of them.
std::vector<std::string> list_variants(const std::string& model);

// Enough of MODEL to plan with. Of a model on the hub only the headers are fetched, and nothing is cached.
Checkpoint open_headers(const std::string& model);

// The "mtp-*.gguf" that is published with a GGUF model, for one whose own file lacks the layer for
// multi-token prediction. Call it after resolve_model. For a repo id the head is downloaded; for a path it is
// looked for nearby. It is chosen by name, so the caller checks that it fits. A model runs without its head,
// so a head that cannot be had is a warning, not an error.
std::optional<std::filesystem::path> resolve_draft_head(const std::string& model);

// The same head, to plan with. Like open_headers, this downloads no weights.
std::optional<Checkpoint> open_draft_head_headers(const std::string& model);

// The same two for the "mmproj-*.gguf" with a model's vision encoder. `check_first` is as for resolve_model.
std::optional<std::filesystem::path> resolve_projector(
    const std::string& model, const std::function<void(const Checkpoint&)>& check_first);
std::optional<Checkpoint> open_projector_headers(const std::string& model);

}  // namespace stoker
