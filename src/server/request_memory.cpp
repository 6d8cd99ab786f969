#include "server/request_memory.h"

#include "base/units.h"
#include "text/reply/rules.h"

namespace stoker::api {
namespace {

// The factors count each copy, and allow for vectors and strings that double as they grow.
constexpr size_t kBytesPerChoice = 4 * kKiB;
constexpr size_t kBytesPerSequenceToken = 16;  // Its id, and its part of a page's key.
constexpr size_t kBytesPerStopByte = 6;        // With the table of its search.
constexpr size_t kBytesPerKeptToken = 2 * sizeof(ReplyToken) + 16;
constexpr size_t kBytesPerKeptTextByte = 16;  // JSON spells a control character in six.
constexpr size_t kBytesPerScore = 120;        // The keys and numbers of one entry of `logprobs`.
constexpr size_t kBytesPerScoredTextByte = 12;

size_t grammar_bytes(const std::optional<Grammar>& grammar) { return grammar ? 2 * grammar->bytes() : 0; }

}  // namespace

int64_t memory_for_job(const Job& job) {
  size_t per_choice = kBytesPerChoice + job.settings.cache_salt.size() +
                      job.settings.biases.size() * sizeof(LogitBias) +
                      2 * job.settings.embeddings.size() * sizeof(InputEmbeddings);
  for (const std::string& stop : job.stop_strings)
    per_choice += sizeof(std::string) + stop.size() * kBytesPerStopByte;
  size_t tokens = 0;
  for (const std::vector<TokenId>& prompt : job.prompts) tokens += prompt.size();
  const size_t grammars = grammar_bytes(job.grammar) + grammar_bytes(job.syntax.rules().strict_grammar);
  return static_cast<int64_t>(grammars + job.image_bytes + job.choices() * per_choice +
                              (job.samples + 1) * tokens * kBytesPerSequenceToken);
}

int64_t memory_for_pooling(const PoolingOrder& order, const Pooler& pooler) {
  size_t bytes = 0;
  for (const PoolingInput& input : order.inputs) {
    const size_t rows =
        pooler.late_interaction ? input.tokens.size() : 3;  // A pooled row is summed in doubles.
    bytes += kBytesPerChoice + order.cache_salt.size() + 2 * input.tokens.size() * kBytesPerSequenceToken +
             rows * pooler.width * sizeof(float);
  }
  return static_cast<int64_t>(bytes) + order.reply_bytes;
}

int64_t memory_for_delta(const ChoiceDelta& delta, const Job& job, bool streams, const Tokenizer& tokenizer) {
  size_t bytes = delta.tokens.size() * kBytesPerSequenceToken;
  if (streams) return static_cast<int64_t>(bytes);

  const auto score_bytes = [&](TokenId token) {
    return kBytesPerScore + tokenizer.bytes(token).size() * kBytesPerScoredTextByte;
  };
  for (const ReplyPiece& piece : delta.pieces) bytes += piece.text.size() * kBytesPerKeptTextByte;
  for (const ReplyToken& token : delta.tokens) {
    bytes += kBytesPerKeptToken + (job.settings.logprobs ? score_bytes(token.scored.token) : 0);
    for (const TokenLogprob& alternative : token.scored.top) bytes += score_bytes(alternative.token);
  }
  return static_cast<int64_t>(bytes);
}

void charge_memory(Quota::Lease& lease, int64_t more) {
  if (lease.resize(lease.size() + more)) return;
  const int64_t most = lease.quota().largest_lease();
  // A request has other leases too, so it is the cause well before this one has reached the limit.
  if (lease.size() + more > most / 4 * 3) {
    throw ApiError(
        400, fmt::format("The request and its reply need too much of the {} that --max-request-memory "
                         "allows. Stream it, or ask for fewer inputs, choices, tokens or log-probabilities.",
                         format_size(lease.quota().total())));
  }
  throw memory_held_by_others();
}

ApiError memory_held_by_others() {
  return {503, "Other requests hold the memory that this one needs. Try again soon."};
}

}  // namespace stoker::api
