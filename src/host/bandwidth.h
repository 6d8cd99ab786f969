#pragma once

namespace stoker {

// Bytes per second that `threads` threads read from RAM together. Takes about a tenth of a second.
double measure_ram_bandwidth(int threads);

}  // namespace stoker
