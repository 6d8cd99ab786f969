// SmolVLM and Idefics3: a Llama behind a vision encoder. In GGUF it goes by the name of Llama.

#include "models/families/families.h"

namespace stoker {

ModelSpec read_idefics3(ModelSource& source) {
  source.enter_text_model("model.text_model.");
  source.skip({"model.vision_model.", "model.connector."});
  Settings& settings = source.settings();
  if (settings.find_text("model_type").value_or("llama") != "llama") settings.refuse("model_type");
  return read_llama(source);
}

}  // namespace stoker
