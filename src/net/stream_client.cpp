#include "net/stream_client.h"

#include <algorithm>
#include <array>
#include <span>
#include <unordered_map>

#include <poll.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <unistd.h>

#include "net/curl_transfer.h"

namespace stoker {

struct StreamClient::State {
  using Clock = std::chrono::steady_clock;

  struct Stream {
    std::unique_ptr<CurlTransfer> transfer;
    std::function<void(Outcome)> on_end;
  };

  static int watch_socket(CURL*, curl_socket_t socket, int wanted, void* state, void*) {
    const int epoll = static_cast<State*>(state)->epoll;
    if (wanted == CURL_POLL_REMOVE) {
      epoll_ctl(epoll, EPOLL_CTL_DEL, socket, nullptr);
      return 0;
    }
    epoll_event event{.events = 0, .data = {.fd = socket}};
    if ((wanted & CURL_POLL_IN) != 0) event.events |= EPOLLIN;
    if ((wanted & CURL_POLL_OUT) != 0) event.events |= EPOLLOUT;
    if (epoll_ctl(epoll, EPOLL_CTL_MOD, socket, &event) != 0) epoll_ctl(epoll, EPOLL_CTL_ADD, socket, &event);
    return 0;
  }

  static int set_timer(CURLM*, long milliseconds, void* state) {
    static_cast<State*>(state)->timer =
        milliseconds < 0 ? Clock::time_point::max() : Clock::now() + std::chrono::milliseconds(milliseconds);
    return 0;
  }

  // epoll_wait counts in milliseconds, which is too coarse for planned arrivals.
  void sleep_until_news(Seconds patience) const {
    const Seconds wait = std::max(Seconds(0), std::min<Seconds>(patience, timer - Clock::now()));
    const int64_t nanoseconds = std::chrono::duration_cast<std::chrono::nanoseconds>(wait).count();
    const timespec timeout{nanoseconds / std::nano::den, nanoseconds % std::nano::den};
    pollfd watched{.fd = epoll, .events = POLLIN};
    ppoll(&watched, 1, &timeout, nullptr);
  }

  void serve_sockets() {
    std::array<epoll_event, 256> events;
    const int count = std::max(0, epoll_wait(epoll, events.data(), events.size(), 0));
    for (const epoll_event& event : std::span(events).first(count)) {
      act(event.data.fd, ((event.events & EPOLLOUT) != 0 ? CURL_CSELECT_OUT : 0) |
                             ((event.events & ~EPOLLOUT) != 0 ? CURL_CSELECT_IN : 0));
    }
    if (Clock::now() >= timer) {
      timer = Clock::time_point::max();
      act(CURL_SOCKET_TIMEOUT, 0);
    }
  }

  void act(curl_socket_t socket, int readiness) const {
    int running = 0;
    curl_multi_socket_action(multi, socket, readiness, &running);
  }

  void end_finished_streams() {
    int left = 0;
    while (const CURLMsg* message = curl_multi_info_read(multi, &left)) {
      const CURLcode result = message->data.result;
      const Stream stream = std::move(streams.extract(message->easy_handle).mapped());
      curl_multi_remove_handle(multi, stream.transfer->handle());
      Outcome outcome;
      try {
        outcome = stream.transfer->finish(result);
      } catch (const Error& error) {
        outcome = error.what();
      }
      stream.on_end(std::move(outcome));
    }
  }

  int epoll = epoll_create1(EPOLL_CLOEXEC);
  CURLM* multi = curl_multi_init();
  Clock::time_point timer = Clock::time_point::max();
  std::unordered_map<CURL*, Stream> streams;
};

StreamClient::StreamClient() {
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);

  initialise_curl();
  state_ = std::make_unique<State>();
  STOKER_CHECK(state_->epoll >= 0 && state_->multi != nullptr);
  curl_multi_setopt(state_->multi, CURLMOPT_SOCKETFUNCTION, &State::watch_socket);
  curl_multi_setopt(state_->multi, CURLMOPT_SOCKETDATA, state_.get());
  curl_multi_setopt(state_->multi, CURLMOPT_TIMERFUNCTION, &State::set_timer);
  curl_multi_setopt(state_->multi, CURLMOPT_TIMERDATA, state_.get());
  curl_multi_setopt(state_->multi, CURLMOPT_PIPELINING, CURLPIPE_NOTHING);
  // By default the pool shrinks with the number of open streams, and each new wave would connect again.
  curl_multi_setopt(state_->multi, CURLMOPT_MAXCONNECTS, 1L << 16);
}

StreamClient::~StreamClient() {
  cancel_all();
  curl_multi_cleanup(state_->multi);
  close(state_->epoll);
}

void StreamClient::start(ClientRequest request, BodySink sink, std::function<void(Outcome)> on_end) {
  auto transfer = std::make_unique<CurlTransfer>(std::move(request), std::move(sink));
  CURL* handle = transfer->handle();
  state_->streams.emplace(handle, State::Stream{std::move(transfer), std::move(on_end)});
  STOKER_CHECK(curl_multi_add_handle(state_->multi, handle) == CURLM_OK);
}

void StreamClient::poll(Seconds patience) {
  state_->sleep_until_news(patience);
  state_->serve_sockets();
  state_->end_finished_streams();
}

void StreamClient::cancel_all() {
  for (const auto& [handle, stream] : state_->streams) curl_multi_remove_handle(state_->multi, handle);
  state_->streams.clear();
}

}  // namespace stoker
