# Sets STOKER_COMMIT, and STOKER_PACKAGE_VERSION, by which a later commit is an upgrade.
set(STOKER_COMMIT unknown)
set(STOKER_PACKAGE_VERSION "${PROJECT_VERSION}")

function(ask_git result)
  execute_process(COMMAND git ${ARGN} WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}" OUTPUT_VARIABLE answer
                  OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${result} "${answer}" PARENT_SCOPE)
endfunction()

ask_git(commit describe --always --dirty --abbrev=12 --exclude=*)
# Sources that were unpacked inside some other repository must not take its commit.
if(commit AND EXISTS "${PROJECT_SOURCE_DIR}/.git")
  set(STOKER_COMMIT "${commit}")
  ask_git(seconds log -1 --no-show-signature --format=%ct)
  string(REPLACE "-" "." commit "${commit}")
  string(APPEND STOKER_PACKAGE_VERSION "+git${seconds}.${commit}")

  ask_git(head_log rev-parse --path-format=absolute --git-path logs/HEAD)
  if(EXISTS "${head_log}")
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${head_log}")
  endif()
endif()
