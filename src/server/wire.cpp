#include "server/wire.h"

#include <random>

namespace stoker::api {

HttpResponse json_response(std::string body) { return {200, "application/json", std::move(body)}; }

HttpResponse error_response(const ApiError& error, ErrorEncoder encode) {
  HttpResponse response = json_response(encode(error));
  response.status = error.status;
  if (error.status == 401) response.headers.emplace_back("WWW-Authenticate", "Bearer");
  if (error.status == 503) response.headers.emplace_back("Retry-After", "1");
  return response;
}

std::string make_id(std::string_view prefix, int length) {
  constexpr std::string_view kAlphabet = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
  thread_local std::mt19937_64 generator = [] {
    std::random_device entropy;
    std::seed_seq seed{entropy(), entropy(), entropy(), entropy()};
    return std::mt19937_64(seed);
  }();
  std::string id(prefix);
  for (int count = 0; count < length; ++count) id += kAlphabet[generator() % kAlphabet.size()];
  return id;
}

std::string make_call_id(std::string_view prefix, const ReplyPiece& start) {
  return start.call_id.empty() ? make_id(prefix) : make_id(prefix, 16) + "_" + start.call_id;
}

}  // namespace stoker::api
