#include "server/conversation.h"

#include "server/api_error.h"

namespace stoker::api {
namespace {

MarkedText render_conversation(const Conversation& conversation, const ModelText& text) {
  const ChatTemplate& chat_template = text.chat_template();
  try {
    return chat_template.render_api_messages(conversation.input);
  } catch (const Error& error) {
    throw ApiError(400, error.what(), "messages");
  }
}

}  // namespace

std::vector<TokenId> encode_conversation(const Conversation& conversation, const ModelText& text) {
  return text.tokenizer().encode(render_conversation(conversation, text), conversation.framing);
}

void add_conversation(Job& job, const Conversation& conversation, const Field& source,
                      const ServedModel& model) {
  job.decoding.continues_text = conversation.input.continue_final_message;
  add_prompt(job, encode_conversation(conversation, *model.text), source, model);
}

}  // namespace stoker::api
