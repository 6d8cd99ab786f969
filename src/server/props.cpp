#include "server/props.h"

#include "server/json/writer.h"

namespace stoker::api {

std::string describe_props(const ModelStatus& model) {
  return json_object([&](JsonWriter& json) {
    json.key("default_generation_settings").begin_object().field("n_ctx", model.context_length).end_object();
    json.field("total_slots", model.max_sequences);
    json.field("model_alias", model.name).field("model_path", model.name);
    json.key("modalities")
        .begin_object()
        .field("vision", model.reads_images)
        .field("audio", false)
        .end_object();
    if (model.text == nullptr) return;
    const Tokenizer& tokenizer = model.text->tokenizer();
    json.field("bos_token", tokenizer.bos_text()).field("eos_token", tokenizer.eos_text());
  });
}

}  // namespace stoker::api
