stoker_library(device USES formats host EXCLUDE "/cuda/|/cpu/(stored/)?kernels/")
add_subdirectory(cpu)
add_subdirectory(cuda)
