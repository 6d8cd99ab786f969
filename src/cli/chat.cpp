#include <iostream>
#include <iterator>
#include <utility>

#include <unistd.h>

#include "base/log.h"
#include "cli/chat/backend.h"
#include "cli/chat/image_files.h"
#include "cli/chat/line_editor.h"
#include "cli/command.h"
#include "cli/model_options.h"
#include "cli/openai_key.h"
#include "generate/conversation.h"
#include "generate/request_error.h"
#include "text/tokenizer/utf8.h"

namespace stoker::cli {
namespace {

constexpr std::string_view kChatHelp = R"(/clear     Start a new conversation
/exit      Leave; so does Ctrl-D
/help      Show this
/image F   Send the PNG, JPEG or WebP file F with the next message
Ctrl-C     Stop a reply, or drop the line
Alt-Enter  Start a new line in the same message
Up, Down   Recall earlier messages; Ctrl-R searches them
A long paste shows as [Paste 1: ...], and is sent whole with Enter.
)";

constexpr std::string_view kImageCommand = "/image";

// Text as any editor or shell gives it, made the same.
std::string read_piped_text() {
  std::string text = normalize_lines(std::string(std::istreambuf_iterator<char>(std::cin), {}));
  if (text.starts_with("\uFEFF")) text.erase(0, 3);
  std::string characters;
  tokenizing::append_characters(text, characters);
  if (characters != text || text.find('\0') != std::string::npos) {
    log::warning("The piped text is not UTF-8, so the model will misread some of it. Save it as UTF-8.");
  }
  return text;
}

// A message may well begin with a path, so a command is a lone word.
bool is_slash_command(std::string_view message) {
  return message.starts_with('/') &&
         message.find_first_not_of("abcdefghijklmnopqrstuvwxyz?", 1) == std::string_view::npos;
}

class ChatCommand final : public Command {
 public:
  void declare(Options& options) override {
    options.begin_topic("Conversation");
    options.text("-p,--prompt", "TEXT", prompt_, "Answer this and exit. Piped text is put before it");
    options.add({.names = "--image",
                 .value_name = "FILE",
                 .help = "A PNG, JPEG or WebP file to send with the first message; may be repeated",
                 .set = [this](const std::string& path) { image_paths_.push_back(path); },
                 .repeated = true});
    options.text("--system-prompt", "TEXT", system_prompt_, "The conversation's system message");
    options.optional("--temperature", "X", sampling_.temperature, number_between(0, 100),
                     "0 takes the likeliest token [default: the model's]");
    options.optional("--max-tokens", "N", sampling_.max_tokens, integer_between(1, INT32_MAX),
                     "Of each reply [default: the model's max_new_tokens, or no limit]");
    options.optional("--seed", "N", sampling_.seed, integer_between(0, INT64_MAX),
                     "Makes replies repeatable");
    options.begin_topic("A running server");
    options.text(
        "--url", "URL", url_,
        "Chat with this OpenAI-compatible server. MODEL is then its name there [default: the first listed]");
    options
        .text("--api-key", "KEY", api_key_,
              "Sent as a bearer token [default: $OPENAI_API_KEY, if --url is the server of $OPENAI_BASE_URL]")
        .is_key = true;
    declare_model(options);
  }

  int run() override try {
    check_options();
    model_options_.apply_log_level();
    for (const std::string& path : image_paths_) next_images_.push_back(read_image_file(path));
    const bool is_piped = isatty(STDIN_FILENO) == 0;
    if (is_piped) take_piped_text();
    if (!system_prompt_.empty()) add_message(Role::kSystem, system_prompt_);
    if (prompt_.empty()) {
      LineEditor editor;  // First, so that what is pasted while the model loads is kept whole.
      backend_ = make_backend();
      converse(editor);
    } else {
      backend_ = make_backend();
      answer(prompt_);
    }
    return 0;
  } catch (const std::exception& error) {
    // An error may quote a server or a chat template.
    const std::string harmless = without_controls(error.what());
    if (harmless != error.what()) throw Error(harmless);
    throw;
  }

 private:
  // Notes which flags are given, since they cannot reach a server that is already running.
  void declare_model(Options& options) {
    model_options_.log_level = "warning";
    model_options_.cache.ram_bytes = 0;  // One conversation never leaves the pool.
    Options of_model;
    model_options_.declare(of_model);
    for (Option option : of_model.all()) {
      option.required = false;
      if (option.names.starts_with('-') && option.names != "--log-level" && option.environment.empty()) {
        option.set = [this, name = option.names, set = option.set](const std::string& value) {
          loading_flag_ = name;
          set(value);
        };
      }
      options.add(std::move(option));
    }
  }

  void check_options() const {
    if (url_.empty() && model_options_.model.empty())
      throw UsageError(
          "MODEL is missing. Name one, or a running server with --url. See `stoker chat --help`.");
    if (url_.empty() && !api_key_.empty())
      throw UsageError("--api-key is for a server. Name one with --url.");
    if (!url_.empty() && !loading_flag_.empty()) {
      throw UsageError(
          fmt::format("{} has no effect with --url. Give it to the server when that starts.", loading_flag_));
    }
    if (model_options_.start.is_manual) {
      throw UsageError(
          "--progressive-manual waits for POST /stages/next, which chat lacks. Use --progressive.");
    }
  }

  std::unique_ptr<ChatBackend> make_backend() {
    if (!url_.empty())
      return make_remote_backend(url_, api_key_.empty() ? openai_key_for(url_) : api_key_,
                                 model_options_.model);
    if (!model_options_.plan.max_num_seqs) model_options_.plan.max_num_seqs = 1;
    return make_local_backend(model_options_);
  }

  void take_piped_text() {
    const std::string piped = read_piped_text();
    prompt_ = piped.empty() || prompt_.empty() ? piped + prompt_ : piped + "\n\n" + prompt_;
    if (prompt_.empty()) throw UsageError("There is no prompt. Give one with -p, or pipe some text in.");
  }

  void add_message(Role role, std::string content) {
    conversation_.messages.push_back({.role = role, .content = std::move(content)});
  }

  // Images come before the words, as models were trained.
  void add_question(const std::string& prompt) {
    Message& message = conversation_.messages.emplace_back();
    for (Attachment& image : std::exchange(next_images_, {})) message.add_attachment(std::move(image));
    std::string characters;  // A stray byte must not pass for the mark of an image.
    tokenizing::append_characters(prompt, characters);
    message.add_text(characters);
  }

  void attach_image(std::string_view typed) try {
    if (typed.empty()) fail("name a file, as in /image photo.jpg.");
    next_images_.push_back(read_image_file(typed_path(typed)));
    std::cerr << "It goes with your next message.\n";
  } catch (const Error& error) {
    print_to(STDERR_FILENO, fmt::format("error: {}\n", error.what()));
  }

  void answer(const std::string& prompt) {
    add_question(prompt);
    ReplyPrinter printer;
    try {
      printer.finish(backend_->reply(conversation_, sampling_, printer));
    } catch (const Error&) {
      if (printer.has_begun()) printer.finish({});
      throw;
    }
    add_message(Role::kAssistant, printer.answer());
  }

  void converse(LineEditor& editor) {
    std::cerr << "Ctrl-C stops a reply, /help lists the commands, /exit leaves.\n\n";
    const Conversation opening = conversation_;
    while (const std::optional<std::string> message = editor.read_message()) {
      if (message->empty()) continue;
      if (*message == "/exit" || *message == "/quit" || *message == "/bye") return;
      if (*message == "/clear") {
        conversation_ = opening;
        next_images_.clear();
      } else if (*message == kImageCommand || message->starts_with(std::string(kImageCommand) + ' ')) {
        attach_image(std::string_view(*message).substr(kImageCommand.size()));
      } else if (*message == "/help" || *message == "/?") {
        std::cerr << kChatHelp;
      } else if (is_slash_command(*message)) {
        std::cerr << *message << " is not a command. /help lists them.\n";
      } else {
        take_turn(*message);
      }
      std::cerr << '\n';
    }
  }

  // A turn that fails leaves the conversation as it was.
  void take_turn(const std::string& message) try { answer(message); } catch (const Error& error) {
    const auto* failed = dynamic_cast<const RequestError*>(&error);
    if (failed != nullptr && failed->cause >= RequestError::Cause::kUnavailable) throw;
    conversation_.messages.pop_back();
    print_to(STDERR_FILENO, fmt::format("error: {}\n", error.what()));
  }

  ModelOptions model_options_;
  std::string loading_flag_;
  std::string url_;
  std::string api_key_;
  std::string prompt_;
  std::string system_prompt_;
  std::vector<std::string> image_paths_;
  std::vector<Attachment> next_images_;
  ChatSampling sampling_;
  Conversation conversation_{.fields = {.messages = "prompt"}};
  std::unique_ptr<ChatBackend> backend_;
};

const Registration<ChatCommand> kChat({
    .name = "chat",
    .summary = "Chat with a model in the terminal",
    .example = "stoker chat HuggingFaceTB/SmolLM2-135M-Instruct\n"
               "stoker chat --url localhost:8000\n"
               "cat notes.txt | stoker chat model.gguf -p 'Summarise this.'",
    .reads_config = true,
});

}  // namespace
}  // namespace stoker::cli
