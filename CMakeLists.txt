# Rockwise is Python, so there is nothing to build. After add_subdirectory, this file gives a project
# rockwise_add_kernel(): see docs/c.md. On its own, it gives MLIR developers their usual test commands:
#
#   cmake -S . -B build && cmake --build build --target check-rock && ctest --test-dir build
#
# They use the active virtual environment, which needs `pip install -e '.[test]'`.
cmake_minimum_required(VERSION 3.20)
project(rockwise LANGUAGES NONE)

include(python/rockwise/cmake/RockwiseConfig.cmake)
if(NOT CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  return()
endif()

find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter)

set(ROCKWISE_LIT
    "${Python3_EXECUTABLE}" -c "__import__('lit.main').main.main()" # The package has no __main__.
    --succinct --verbose "--param=output=${PROJECT_BINARY_DIR}/lit" "${PROJECT_SOURCE_DIR}/test/lit")

add_custom_target(check-rock COMMAND ${ROCKWISE_LIT} COMMENT "Running the lit suite" USES_TERMINAL VERBATIM)

enable_testing()
add_test(NAME lit COMMAND ${ROCKWISE_LIT})
add_test(NAME pytest COMMAND "${Python3_EXECUTABLE}" -m pytest --ignore=test/test_lit.py
         WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
