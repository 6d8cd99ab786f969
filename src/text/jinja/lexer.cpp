#include "text/jinja/lexer.h"

#include <algorithm>
#include <cctype>
#include <charconv>

#include <utf8proc.h>

#include "base/error.h"
#include "text/jinja/text.h"

namespace stoker::jinja {
namespace {

// Jinja turns every line ending into "\n" and drops the one that ends the file.
std::string with_plain_newlines(std::string_view source) {
  std::string plain;
  for (size_t i = 0; i < source.size(); ++i) {
    if (!source.substr(i).starts_with("\r\n")) plain += source[i] == '\r' ? '\n' : source[i];
  }
  if (plain.ends_with('\n')) plain.pop_back();
  return plain;
}

bool is_ascii_digit(char byte) { return byte >= '0' && byte <= '9'; }
bool is_in_name(char byte) { return byte == '_' || std::isalnum(static_cast<unsigned char>(byte)) != 0; }

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source) {}

  std::vector<Token> run() {
    while (position_ < source_.size()) {
      read_data(find_opening(position_));
      if (take("{#")) {
        skip_comment();
      } else if (take("{{")) {
        read_code(Token::Kind::kPrintBegin, "}}");
      } else if (const size_t close = match_bare_tag(position_, "raw"); close != kNone) {
        read_raw(close);
      } else if (take("{%")) {
        read_code(Token::Kind::kTagBegin, "%}");
      }
    }
    emit(Token::Kind::kEnd, "");
    return std::move(tokens_);
  }

 private:
  static constexpr size_t kNone = std::string_view::npos;

  char at(size_t position) const { return position < source_.size() ? source_[position] : '\0'; }
  bool has_sign(size_t position) const { return at(position) == '-' || at(position) == '+'; }

  void move_to(size_t position) {
    line_ += static_cast<int>(std::ranges::count(source_.substr(position_, position - position_), '\n'));
    position_ = position;
  }

  bool take(std::string_view text) {
    if (!source_.substr(position_).starts_with(text)) return false;
    move_to(position_ + text.size());
    return true;
  }

  void emit(Token::Kind kind, std::string_view text) { tokens_.push_back({kind, std::string(text), line_}); }

  void emit_up_to(Token::Kind kind, size_t end) {
    emit(kind, source_.substr(position_, end - position_));
    move_to(end);
  }

  size_t find_opening(size_t from) const {
    while ((from = source_.find('{', from)) != kNone) {
      const char next = at(++from);
      if (next == '{' || next == '%' || next == '#') return from - 1;
    }
    return source_.size();
  }

  // Emits the text before `opening`, less the white space that the tag there strips.
  void read_data(size_t opening) {
    std::string_view data = source_.substr(position_, opening - position_);
    const size_t blank = skip_space_backwards(data, data.size());
    if (at(opening + 2) == '-') {
      data = data.substr(0, blank);
    } else if (opening < source_.size() && at(opening + 1) != '{' && at(opening + 2) != '+') {
      const size_t line_start = data.rfind('\n') + 1;
      const bool starts_line = line_start > 0 || position_ == 0 || at(position_ - 1) == '\n';
      if (starts_line && blank <= line_start) data = data.substr(0, line_start);
    }
    if (!data.empty()) emit(Token::Kind::kData, data);
    move_to(opening);
  }

  // Takes `closing` with its sign, and the white space after it that it strips.
  bool take_closing(std::string_view closing) {
    const bool is_tag = closing != "}}";
    const char sign = at(position_) == '-' || (is_tag && at(position_) == '+') ? at(position_) : '\0';
    const size_t begin = position_ + (sign ? 1 : 0);
    if (!source_.substr(begin).starts_with(closing)) return false;
    move_to(begin + closing.size());
    if (sign == '-') move_to(skip_space(source_, position_));
    if (!sign && is_tag) take("\n");
    return true;
  }

  void skip_comment() {
    if (has_sign(position_)) ++position_;
    const size_t end = source_.find("#}", position_);
    if (end == kNone) fail("line {}: a comment is not closed", line_);
    move_to(end > position_ && has_sign(end - 1) ? end - 1 : end);
    take_closing("#}");
  }

  // If `{% name %}` stands at `position`, where its closing begins.
  size_t match_bare_tag(size_t position, std::string_view name) const {
    if (!source_.substr(position).starts_with("{%")) return kNone;
    position = skip_space(source_, position + (has_sign(position + 2) ? 3 : 2));
    if (!source_.substr(position).starts_with(name)) return kNone;
    position = skip_space(source_, position + name.size());
    return source_.substr(position + (has_sign(position) ? 1 : 0)).starts_with("%}") ? position : kNone;
  }

  void read_raw(size_t close) {
    move_to(close);
    if (!take("%}")) take_closing("%}");  // The newline after `{% raw %}` stays.
    size_t end = position_;
    while ((close = match_bare_tag(end, "endraw")) == kNone) {
      if (end == source_.size()) fail("line {}: 'raw' has no 'endraw'", line_);
      end = find_opening(end + 1);
    }
    read_data(end);
    move_to(close);
    take_closing("%}");
  }

  void read_code(Token::Kind kind, std::string_view closing) {
    const int first_line = line_;
    emit(kind, "");
    if (has_sign(position_)) ++position_;
    for (int open_braces = 0;;) {
      move_to(skip_space(source_, position_));
      if (position_ == source_.size()) fail("line {}: '{}' is missing", first_line, closing);
      if (const int line = line_; open_braces == 0 && take_closing(closing)) {
        tokens_.push_back({Token::Kind::kClose, std::string(closing), line});
        return;
      }
      if (at(position_) == '{') ++open_braces;
      if (at(position_) == '}' && --open_braces < 0) fail("line {}: '}}' closes nothing", line_);
      read_token();
    }
  }

  void read_token() {
    const char first = at(position_);
    if (first == '"' || first == '\'') return read_string(first);
    if (is_ascii_digit(first)) return read_number();
    if (is_in_name(first)) return emit_up_to(Token::Kind::kName, end_of_run(position_, is_in_name));
    for (const std::string_view pair : {"==", "!=", "<=", ">=", "//", "**"}) {
      if (source_.substr(position_).starts_with(pair)) return emit_up_to(Token::Kind::kSymbol, position_ + 2);
    }
    emit_up_to(Token::Kind::kSymbol, position_ + character_at(source_, position_).size);
  }

  size_t end_of_run(size_t position, bool (*belongs)(char)) const {
    while (belongs(at(position))) ++position;
    return position;
  }

  void read_number() {
    const auto digits = [&](size_t from) {
      return end_of_run(from, [](char byte) { return is_ascii_digit(byte) || byte == '_'; });
    };
    const size_t integer_end = digits(position_);
    size_t end = integer_end;
    if (at(position_ - 1) != '.') {  // `pair.0.1` is two look-ups.
      if (at(end) == '.' && is_ascii_digit(at(end + 1))) end = digits(end + 1);
      const size_t exponent = end + (has_sign(end + 1) ? 2 : 1);
      if ((at(end) == 'e' || at(end) == 'E') && is_ascii_digit(at(exponent))) end = digits(exponent);
    }
    emit_up_to(end == integer_end ? Token::Kind::kInteger : Token::Kind::kFloat, end);
    std::erase(tokens_.back().text, '_');
  }

  void read_string(char quote) {
    std::string text;
    size_t cursor = position_ + 1;
    while (at(cursor) != quote) {
      if (cursor >= source_.size()) fail("line {}: a string is not closed", line_);
      if (const char byte = source_[cursor++]; byte == '\\') {
        text += read_escape(cursor);
      } else {
        text += byte;
      }
    }
    emit(Token::Kind::kString, text);
    move_to(cursor + 1);
  }

  // Python's escapes. `cursor` is just past the backslash.
  std::string read_escape(size_t& cursor) const {
    constexpr std::string_view kLetters = "\\'\"abfnrtv", kMeanings = "\\'\"\a\b\f\n\r\t\v";
    const char letter = at(cursor);
    if (letter >= '0' && letter <= '7') return read_code_point(cursor, 3, 8);
    if (letter == 'x' || letter == 'u' || letter == 'U') {
      return read_code_point(++cursor, letter == 'x' ? 2 : letter == 'u' ? 4 : 8, 16);
    }
    const size_t known = kLetters.find(letter);
    if (known == kNone && letter != '\n') return "\\";
    ++cursor;
    return known == kNone ? "" : std::string(1, kMeanings[known]);
  }

  std::string read_code_point(size_t& cursor, size_t digits, int base) const {
    const std::string_view field = source_.substr(cursor, digits);
    uint32_t code = 0;
    const size_t used = std::from_chars(field.begin(), field.end(), code, base).ptr - field.begin();
    if ((base == 16 && used < digits) || !utf8proc_codepoint_valid(static_cast<int32_t>(code))) {
      fail("line {}: the escape with '{}' names no character", line_, field);
    }
    cursor += used;
    return encode_character(static_cast<int32_t>(code));
  }

  std::string_view source_;
  size_t position_ = 0;
  int line_ = 1;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> tokenize(std::string_view source) { return Lexer(with_plain_newlines(source)).run(); }

}  // namespace stoker::jinja
