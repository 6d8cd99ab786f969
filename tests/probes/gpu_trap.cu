// Preloaded into the program. On SIGUSR1 a kernel traps, after which every CUDA call of the process fails.

#include <csignal>
#include <semaphore>
#include <thread>

namespace {

__global__ void trap() { __trap(); }

std::binary_semaphore signalled(0);

[[gnu::constructor]] void wait_for_signal() {
  std::signal(SIGUSR1, [](int) { signalled.release(); });
  std::thread([] {
    signalled.acquire();
    trap<<<1, 1>>>();
  }).detach();
}

}  // namespace
