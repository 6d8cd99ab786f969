#include "server/router.h"

#include <algorithm>
#include <array>
#include <utility>

#include <nlohmann/json.hpp>

#include "generate/task.h"
#include "server/anthropic/routes.h"
#include "server/llama_completion.h"
#include "server/model_choice.h"
#include "server/openai/routes.h"
#include "server/page/page.h"
#include "server/pooling_routes.h"
#include "server/pooling_sender.h"
#include "server/props.h"
#include "server/responses/routes.h"
#include "server/stage_routes.h"

namespace stoker::api {
namespace {

constexpr Seconds kTimeToWaitForPlace{0.2};
constexpr uint64_t kStoredResponseBytes = 256 * kMiB;  // For all keys together.

constexpr std::string_view kResetPath = "/reset_prefix_cache";  // Takes no body.
constexpr std::string_view kNextStagePath = "/stages/next";     // Needs none.

// What a route may draw on.
struct Caller {
  const ServedModel& model;
  Client client;
  responses::ResponseStore& responses;
};

struct Route {
  std::string_view path;
  Outcome (*read_body)(const Field& body, const Caller& caller) = nullptr;  // Null unless a model answers.
  std::optional<Task> task;  // What the model must be able to do, unless any model will do.

  bool is_page() const { return read_body == nullptr && path != kResetPath; }
};

template <auto Read>
Outcome with_model(const Field& body, const Caller& caller) {
  return Read(body, caller.model);
}

template <auto Read>
Outcome with_client(const Field& body, const Caller& caller) {
  return Read(body, caller.model, caller.client);
}

Outcome create_response(const Field& body, const Caller& caller) {
  return responses::create(body, caller.model, caller.responses, caller.client);
}

template <auto Read>
Outcome with_store(const Field& body, const Caller& caller) {
  return Read(body, caller.model, caller.responses);
}

std::string reset_prefix_cache(ModelSet& models, TenantId tenant) {
  try {
    models.reset_prefix_cache(tenant);
  } catch (const Error& error) {
    throw ApiError(500, fmt::format("The prefix cache was not cleared in full: {}", error.what()));
  }
  return R"({"success":true})";
}

constexpr std::string_view kResponsesFolder = "/v1/responses/";
constexpr std::string_view kStoredResponsePath = "/v1/responses/ID";
constexpr std::string_view kModelPrefix = "/v1/models/";
constexpr std::array kRoutes{
    Route{"/v1/chat/completions", with_client<openai::chat_completion>, Task::kGenerate},
    Route{"/v1/completions", with_model<openai::completion>, Task::kGenerate},
    Route{"/v1/responses", create_response, Task::kGenerate},
    Route{"/v1/responses/input_tokens", with_store<responses::count_input_tokens>, Task::kGenerate},
    Route{kStoredResponsePath},
    Route{"/v1/messages", with_client<anthropic::messages>, Task::kGenerate},
    Route{"/v1/messages/count_tokens", with_model<anthropic::count_tokens>, Task::kGenerate},
    Route{"/completion", with_model<llama_completion>, Task::kGenerate},
    Route{"/apply-template", with_model<openai::apply_template>, Task::kGenerate},
    Route{"/v1/embeddings", with_model<create_embeddings>, Task::kEmbed},
    Route{"/v1/rerank", with_model<rerank>, Task::kRerank},
    Route{"/tokenize", with_model<openai::tokenize>},
    Route{"/detokenize", with_model<openai::detokenize>},
    Route{kResetPath},
    Route{kNextStagePath, with_model<next_stage>},
    Route{"/v1/models"},
    Route{"/props"},
    Route{"/metrics"},
    Route{"/health"},
    Route{"/"},
};

// llama-server answers to these too, and clients that were set up for it use them.
std::string_view without_alias(std::string_view path) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 7> kAliases{{
      {"/responses", "/v1/responses"},
      {"/chat/completions", "/v1/chat/completions"},
      {"/completions", "/v1/completions"},
      {"/rerank", "/v1/rerank"},
      {"/v2/rerank", "/v1/rerank"},
      {"/models", "/v1/models"},
      {"/v1/health", "/health"},
  }};
  const auto* alias = std::ranges::find_if(kAliases, [&](const auto& each) { return each.first == path; });
  return alias != kAliases.end() ? alias->second : path;
}

// Null if there is none.
const Route* look_up_route(std::string_view path) {
  if (path.starts_with(kModelPrefix)) path = "/v1/models";
  if (path.starts_with("/v1/responses/resp_") && path.rfind('/') < kResponsesFolder.size())
    path = kStoredResponsePath;
  const auto* route = std::ranges::find(kRoutes, path, &Route::path);
  return route != kRoutes.end() ? route : nullptr;
}

const Route& find_route(std::string_view path) {
  if (const Route* route = look_up_route(path)) return *route;
  throw ApiError(
      404, fmt::format(
               "There is no route {:.200}. Chats go to /v1/chat/completions, /v1/responses or /v1/messages.",
               path));
}

ErrorEncoder error_encoder_for(std::string_view path) {
  return path.starts_with("/v1/messages") ? anthropic::encode_error : openai::encode_error;
}

void check_method(const HttpRequest& head, const Route& route, Exchange& exchange) {
  const bool is_page = route.is_page();
  if (route.path == kStoredResponsePath && head.method == "DELETE") return;
  if (is_page ? head.method == "GET" || head.method == "HEAD" : head.method == "POST") return;
  exchange.add_header("Allow", is_page ? "GET, HEAD" : "POST");
  throw ApiError(405, fmt::format("{} takes {} requests.", route.path, is_page ? "GET" : "POST"));
}

HttpResponse answer_from_store(const HttpRequest& request, responses::ResponseStore& store) {
  const std::string_view id = std::string_view(request.path).substr(kResponsesFolder.size());
  try {
    return json_response(request.method == "DELETE" ? responses::remove(id, store)
                                                    : responses::retrieve(id, store));
  } catch (const ApiError& error) {
    return error_response(error, openai::encode_error);
  }
}

// A browser's question whether an allowed page may send its request.
HttpResponse answer_preflight(const HttpRequest& head) {
  return {.headers = {{"Access-Control-Allow-Methods", "GET, POST, DELETE"},
                      {"Access-Control-Allow-Headers",
                       std::string(head.header("access-control-request-headers").value_or(""))},
                      {"Access-Control-Max-Age", "600"}}};
}

}  // namespace

Router::Router(HttpServer& server, const AccessOptions& access, int max_open_requests)
    : server_(server), access_(access), max_open_requests_(max_open_requests) {
  const Allowance all{Quota(max_open_requests), server.memory()};
  const std::vector<TenantId> tenants = access_.tenants();
  for (const TenantId tenant : tenants) {
    responses_.try_emplace(tenant, kStoredResponseBytes / tenants.size());
    allowances_.emplace(tenant, tenant == kSoleTenant
                                    ? all
                                    : Allowance{all.places.for_one_user(), all.memory.for_one_user()});
  }
}

void Router::serve(ModelSet& models) {
  server_.post([this, &models] {
    models_ = &models;
    metrics_ = std::vector<Metrics>(models.size());
    release_waiting();
  });
}

void Router::give_up(std::string reason) {
  server_.post([this, reason = std::move(reason)] {
    why_gave_up_ = reason;
    release_waiting();
  });
}

std::optional<HttpResponse> Router::screen(const HttpRequest& head, Exchange& exchange) {
  const std::string_view path = without_alias(head.path);
  RequestLog& line = exchange.request_log();
  if (const Route* route = look_up_route(path)) line.set_route(route->path);
  if (models_ != nullptr && models_->size() == 1) line.add("model={:?}", models_->name(0));
  try {
    if (path != "/health" || head.header("origin")) access_.check_origin(head);
    if (const auto origin = head.header("origin")) {
      exchange.add_header("Access-Control-Allow-Origin", *origin);
      exchange.add_header("Vary", "Origin");
      if (head.method == "OPTIONS") return answer_preflight(head);
    }
    if (!access_.is_public(path)) exchange.charge_to(allowances_.at(access_.check_key(head)).memory);
    check_method(head, find_route(path), exchange);
    // Monitors ask for these every few seconds.
    if (path == "/health" || path == "/metrics") line.set_level(log::Level::kDebug);
    return std::nullopt;
  } catch (const ApiError& error) {
    return error_response(error, error_encoder_for(head.path));
  }
}

void Router::handle(HttpRequest request, std::shared_ptr<Exchange> exchange) {
  std::string path(without_alias(request.path));
  const ErrorEncoder encode_error = error_encoder_for(path);
  if (path == "/health") return exchange->respond(health(encode_error));
  if (path == "/") return exchange->respond(built_in_page());
  if (find_route(path).path == kStoredResponsePath) {
    return exchange->respond(answer_from_store(request, responses_.at(access_.check_key(request))));
  }
  // Pages need no place, so that an overloaded server can still be watched.
  if (models_ != nullptr && find_route(path).is_page()) return exchange->respond(read_page(path));

  // Public metrics belong to no key, and come here only while the model loads.
  const TenantId tenant = access_.is_public(path) ? allowances_.begin()->first : access_.check_key(request);
  const auto& [places, memory] = allowances_.at(tenant);
  auto open =
      std::make_shared<OpenRequest>(std::move(exchange), encode_error, tenant, memory, Quota::Lease(places));
  admit(std::make_shared<Arrival>(std::move(path), std::move(request.body), std::move(request.body_memory),
                                  std::move(open)));
}

HttpResponse Router::refusal(const HttpRequest& head, int status, std::string_view reason) {
  return error_response(ApiError(status, std::string(reason)), error_encoder_for(head.path));
}

HttpResponse Router::health(ErrorEncoder encode_error) const {
  if (models_ != nullptr) return json_response(describe_health(*models_));
  return error_response(ApiError(503, why_gave_up_.value_or("The model is loading.")), encode_error);
}

HttpResponse Router::read_page(std::string_view path) const try {
  if (path == "/metrics")
    return {200, "text/plain; version=0.0.4; charset=utf-8", Metrics::render(metrics_, *models_)};
  if (path == "/props") return json_response(describe_props(models_->status(default_model(*models_))));
  if (!path.starts_with(kModelPrefix)) return json_response(openai::list_models(*models_));
  const int index = model_in_path(path.substr(kModelPrefix.size()), *models_);
  return json_response(openai::describe_model(models_->status(index)));
} catch (const ApiError& error) {
  return error_response(error, openai::encode_error);
}

void Router::admit(const ArrivalPtr& arrival) {
  const std::shared_ptr<OpenRequest>& request = arrival->request;
  request->exchange->on_client_left([this, request] {
    request->client_left = true;
    request->place.release();
    waiting_.remove_if([&](const ArrivalPtr& other) { return other->request == request; });
    if (models_ != nullptr) models_->drop_waiters_that_left();
  });
  if (!request->place.resize(1, waiting_for_place_[request->tenant])) return wait_for_place(arrival);
  dispatch(arrival);
}

// Were a request refused at once, each free place would go back to the client that has just left it, and
// those that wait for Retry-After would never get in.
void Router::wait_for_place(const ArrivalPtr& arrival) {
  ++waiting_for_place_[arrival->request->tenant];
  server_.post_after(kTimeToWaitForPlace, [this, arrival] {
    OpenRequest& request = *arrival->request;
    --waiting_for_place_[request.tenant];
    if (request.client_left) return;
    if (request.place.resize(1)) return dispatch(arrival);
    request.refuse(ApiError(503, fmt::format("The server has no room for more open requests, of which "
                                             "--max-num-queued-reqs allows {}. Try again soon.",
                                             max_open_requests_)));
  });
}

void Router::dispatch(const ArrivalPtr& arrival) {
  OpenRequest& request = *arrival->request;
  if (why_gave_up_) return request.refuse(ApiError(503, *why_gave_up_));
  if (models_ == nullptr) return waiting_.push_back(arrival);
  if (find_route(arrival->path).is_page()) return request.respond(read_page(arrival->path));
  workers_.run(0, request.tenant, [this, arrival] { measure_body(arrival); });
}

// This and the next three run on a worker's thread.
void Router::measure_body(const ArrivalPtr& arrival) {
  const std::shared_ptr<OpenRequest>& request = arrival->request;
  if (request->client_left) return;
  const uint64_t bytes = memory_to_read(arrival->body);
  if (bytes <= Workers::kMostSmallBytes) return read_body(arrival);
  if (bytes <= Workers::kMostBytes) {
    return workers_.run(bytes, request->tenant, [this, arrival] { read_body(arrival); });
  }
  const ApiError error(400,
                       fmt::format("The body has so many JSON values, or such deep ones, that reading it "
                                   "could take more than {}. Split it into several requests.",
                                   format_size(Workers::kMostBytes)));
  post_response(request, error_response(error, request->encode_error));
}

void Router::read_body(const ArrivalPtr& arrival) {
  const std::shared_ptr<OpenRequest>& request = arrival->request;
  if (request->client_left) return;
  const auto refuse = [&](const ApiError& error) {
    post_response(request, error_response(error, request->encode_error));
  };
  try {
    if (arrival->path == kResetPath)
      return post_response(request, json_response(reset_prefix_cache(*models_, request->tenant)));
    const Json json =
        parse_json(arrival->path == kNextStagePath && arrival->body.empty() ? "{}" : arrival->body);
    const Field body(json);
    body.object();
    run_route(arrival, body);
  } catch (const ApiError& error) {
    refuse(error);
  } catch (const RequestError& error) {
    refuse(ApiError(error));
  } catch (const Error& error) {
    refuse(ApiError(400, error.what()));
  } catch (const std::exception& error) {
    refuse(ApiError(500, error.what()));
  }
}

void Router::run_route(const ArrivalPtr& arrival, const Field& body) {
  const std::shared_ptr<OpenRequest>& request = arrival->request;
  const Route& route = find_route(arrival->path);
  const int index = choose_model(body["model"], route.task, *models_);
  if (!request->model && !lease_model(arrival, index)) return;
  const ServedModel& model = *request->model;
  if (route.task) require_task(model.spec, model.name, *route.task);
  Outcome outcome =
      route.read_body(body, {model, {request->tenant, request->memory}, responses_.at(request->tenant)});
  if (auto* reply = std::get_if<std::string>(&outcome)) {
    return post_response(request, json_response(std::move(*reply)));
  }
  const SenderContext context{model, server_, metrics_[index], workers_};
  if (auto* order = std::get_if<PoolingOrder>(&outcome))
    return start_pooling(std::move(*order), request, context);
  ReplySender::start(std::get<Order>(std::move(outcome)), request, context);
}

// False if the request must wait for its model. It then holds no thread and no parsed JSON, and its body is
// read again when the model is there.
bool Router::lease_model(const ArrivalPtr& arrival, int index) {
  const std::shared_ptr<OpenRequest>& request = arrival->request;
  if (models_->size() > 1) {
    server_.post(
        [this, request, index] { request->exchange->request_log().add("model={:?}", models_->name(index)); });
  }
  request->model = models_->try_lease(index);
  if (request->model) return true;
  const auto resume = [this, arrival](ModelLease model) {
    arrival->request->model = std::move(model);
    workers_.run(0, arrival->request->tenant, [this, arrival] { measure_body(arrival); });
  };
  const auto refuse = [this, request](const std::string& reason) {
    post_response(request, error_response(ApiError(503, reason), request->encode_error));
  };
  models_->await_lease(index, {resume, refuse, [request] { return request->client_left.load(); }});
  return false;
}

void Router::post_response(const std::shared_ptr<OpenRequest>& request, HttpResponse response) {
  server_.post(
      [request, response = std::move(response)]() mutable { request->respond(std::move(response)); });
}

void Router::release_waiting() {
  for (const ArrivalPtr& arrival : std::exchange(waiting_, {})) dispatch(arrival);
}

}  // namespace stoker::api
