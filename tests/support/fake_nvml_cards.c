// Two cards for the tuner's tests, each with 1 GiB in use by others. While the process that the file "gpu" names
// is alive, it holds the MiB given there on the first card, and half of that on the second.
#include <signal.h>
#include <stdint.h>
#include <stdio.h>

int nvmlInit_v2(void) { return 0; }

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = 2;
  return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t* card) {
  *card = index + 1;
  return 0;
}

int nvmlDeviceGetMemoryInfo(uintptr_t card, uint64_t* total_free_used) {
  int process = 0;
  int mebibytes = 0;
  FILE* file = fopen("gpu", "r");
  if (file != NULL) {
    if (fscanf(file, "%d %d", &process, &mebibytes) != 2 || kill(process, 0) != 0) mebibytes = 0;
    fclose(file);
  }
  total_free_used[0] = (uint64_t)24 << 30;
  total_free_used[2] = (1024 + mebibytes / card) << 20;
  total_free_used[1] = total_free_used[0] - total_free_used[2];
  return 0;
}
