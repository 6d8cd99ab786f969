stoker_library(device USES formats host EXCLUDE "/cpu/kernels/")
add_subdirectory(cpu)
