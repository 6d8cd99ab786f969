#include "device/cuda/rig.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <map>
#include <mutex>
#include <string_view>

#include <cuda.h>

#include "base/error.h"

namespace stoker::cuda {
namespace {

constexpr unsigned kMostRigGroups = 4;

// The program does not link the driver, so that it also starts where there is none.
template <typename Function>
void call_driver(const char* name, auto... arguments) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, CUDA_VERSION, cudaEnableDefault),
        "find green contexts");
  const CUresult status =
      function ? reinterpret_cast<Function*>(function)(arguments...) : CUDA_ERROR_NOT_FOUND;
  if (status != CUDA_SUCCESS) fail("STOKER_CUDA_RIG is set, but {} gave error {}.", name, int{status});
}

#define STOKER_DRIVER(function, ...) call_driver<decltype(function)>(#function, __VA_ARGS__)

std::vector<std::shared_ptr<const RigGroup>> divide_card(int ordinal, std::string_view setting) {
  unsigned size = 0;
  const auto [rest, error] = std::from_chars(setting.begin(), setting.end(), size);
  if (error != std::errc() || rest != setting.end() || size == 0)
    fail("STOKER_CUDA_RIG is '{}'. Set it to a number of multiprocessors, such as 8, or unset it.", setting);

  CUdevice card{};
  STOKER_DRIVER(cuDeviceGet, &card, ordinal);
  CUdevResource whole{};
  STOKER_DRIVER(cuDeviceGetDevResource, card, &whole, CU_DEV_RESOURCE_TYPE_SM);
  std::array<CUdevResource, kMostRigGroups> parts{};
  CUdevResource unused{};
  unsigned count = kMostRigGroups;
  STOKER_DRIVER(cuDevSmResourceSplitByCount, parts.data(), &count, &whole, &unused, 0U, size);
  if (count == 0) fail("STOKER_CUDA_RIG is {}, but the card has {} multiprocessors.", size, whole.sm.smCount);

  std::vector<std::shared_ptr<const RigGroup>> groups;
  for (CUdevResource& part : std::span(parts).first(count)) {
    CUdevResourceDesc description{};
    STOKER_DRIVER(cuDevResourceGenerateDesc, &description, &part, 1U);
    CUgreenCtx context{};
    STOKER_DRIVER(cuGreenCtxCreate, &context, description, card, unsigned{CU_GREEN_CTX_DEFAULT_STREAM});
    groups.push_back(std::make_shared<RigGroup>(context, static_cast<int>(part.sm.smCount)));
  }
  return groups;
}

}  // namespace

std::shared_ptr<const RigGroup> RigGroup::take(int ordinal) {
  const char* setting = std::getenv("STOKER_CUDA_RIG");
  if (setting == nullptr || *setting == '\0') return nullptr;
  static std::mutex mutex;
  static std::map<int, std::vector<std::shared_ptr<const RigGroup>>> groups_of_card;
  const std::scoped_lock lock(mutex);
  auto& groups = groups_of_card[ordinal];
  if (groups.empty()) groups = divide_card(ordinal, setting);
  return *std::ranges::min_element(groups, {}, [](const auto& group) { return group.use_count(); });
}

Stream RigGroup::make_stream() const {
  CUstream stream = nullptr;
  STOKER_DRIVER(cuGreenCtxStreamCreate, &stream, static_cast<CUgreenCtx>(context_),
                unsigned{CU_STREAM_NON_BLOCKING}, 0);
  return {stream, cudaStreamDestroy};
}

}  // namespace stoker::cuda
