#include <random>

#include <gtest/gtest.h>

#include "net/event_stream_parser.h"
#include "net/http_client.h"

namespace stoker {
namespace {

TEST(EventStreamParser, GivesTheSameEventsHoweverTheBytesAreSplit) {
  const std::string_view stream =
      "\xEF\xBB\xBF"
      "data: one\n\n: comment\n\nevent: x\r\ndata:two\r\ndata:  lines\r\n\r\ndata\r\rdatabase: no\n\ndata: "
      "unfinished\n";
  std::mt19937 random(1);
  for (size_t longest = 1; longest <= stream.size(); ++longest) {
    EventStreamParser parser;
    std::vector<std::string> events;
    for (std::string_view rest = stream; !rest.empty();) {
      const std::string_view piece = rest.substr(0, 1 + random() % longest);
      parser.feed(piece, [&](std::string_view data) { events.emplace_back(data); });
      rest.remove_prefix(piece.size());
    }
    EXPECT_EQ(events, (std::vector<std::string>{"one", "two\n lines", ""}));
  }
}

TEST(EventStreamParser, RefusesAnEndlessLine) {
  EventStreamParser parser;
  const std::string piece(EventStreamParser::kMaxEventBytes, 'x');
  parser.feed(piece, {});
  EXPECT_THROW(parser.feed("x", {}), Error);
}

TEST(Url, ResolvesALocation) {
  EXPECT_EQ(resolve_url("https://a.test/x/y?q", "/z"), "https://a.test/z");
  EXPECT_EQ(resolve_url("https://a.test/x/y", "../z?s=1"), "https://a.test/z?s=1");
  EXPECT_EQ(resolve_url("https://a.test/x", "//b.test/z"), "https://b.test/z");
}

TEST(Url, AnOriginIsSchemeHostAndPort) {
  EXPECT_TRUE(same_origin("https://a.test/x", "https://A.test:443/y"));
  for (const char* other :
       {"http://a.test/", "https://a.test:444/", "https://cdn.a.test/", "https://a.test@b.test/"}) {
    EXPECT_FALSE(same_origin("https://a.test/", other)) << other;
  }
}

TEST(Url, ThePrintableFormHasNoSecret) {
  EXPECT_EQ(printable_url("https://me:secret@a.test:81/x?key=secret#secret"), "https://a.test:81/x");
}

}  // namespace
}  // namespace stoker
