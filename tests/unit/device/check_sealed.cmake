# Fails if objects built for wider instructions define a function outside their own namespace. The linker
# could pick that copy of an inline function for every caller, and older processors would crash on it.
execute_process(COMMAND ${NM} --defined-only --extern-only ${OBJECTS} OUTPUT_VARIABLE symbols
                COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL " [TW] [^\n]+" functions "${symbols}")
if(NOT functions)
  message(FATAL_ERROR "No functions found in ${OBJECTS}")
endif()
list(FILTER functions EXCLUDE REGEX "3cpu[0-9]+${ISA}|__clang_call_terminate")
if(functions)
  message(FATAL_ERROR "Shared functions were compiled for ${ISA}: ${functions}")
endif()
