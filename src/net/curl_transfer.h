#pragma once

#include <chrono>
#include <exception>
#include <memory>

#include <curl/curl.h>

#include "net/http_client.h"

namespace stoker {

void initialise_curl();

// One request as a libcurl easy handle, for the blocking client and the one with many streams.
// libcurl keeps this object's address, so it cannot move.
class CurlTransfer {
 public:
  CurlTransfer(ClientRequest request, BodySink sink);
  CurlTransfer(const CurlTransfer&) = delete;
  CurlTransfer& operator=(const CurlTransfer&) = delete;

  CURL* handle() const { return handle_.get(); }
  bool stalled() const;

  // The outcome, given libcurl's result. Throws NetworkError, or what the sink threw.
  ClientResponse finish(CURLcode result);

 private:
  void set_method();
  void set_headers();
  void set_callbacks();
  void take_header(std::string_view line);
  void take_body(std::string_view piece);

  template <void (CurlTransfer::*Take)(std::string_view)>
  static size_t receive(char* data, size_t size, size_t count, void* transfer);
  static int check_progress(void* transfer, curl_off_t, curl_off_t, curl_off_t, curl_off_t);

  ClientRequest request_;
  BodySink sink_;
  ClientResponse response_;
  std::exception_ptr failure_;
  std::chrono::steady_clock::time_point last_heard_ = std::chrono::steady_clock::now();
  char detail_[CURL_ERROR_SIZE] = {};
  std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers_{nullptr, curl_slist_free_all};
  std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> handle_{nullptr, curl_easy_cleanup};
};

}  // namespace stoker
