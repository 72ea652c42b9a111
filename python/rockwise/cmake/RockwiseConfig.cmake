# rockwise_add_kernel(NAME ARCH arch KERNEL gemm -n 4096 ...)
# rockwise_add_kernel(NAME ARCH arch FILE saved.rock)
#
# Adds a static library NAME, with the header NAME.h, from `rockwise gen --emit c`. See docs/c.md.

cmake_policy(VERSION 3.20)

function(_rockwise_find_python)
  get_filename_component(root "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../.." ABSOLUTE)
  set(installed "")
  if(root MATCHES "^(.*)/lib(64)?/(python[0-9.]+t?)/site-packages$")
    set(installed "${CMAKE_MATCH_1}/bin/${CMAKE_MATCH_3}")
  endif()
  if(EXISTS "${installed}" AND NOT Python3_EXECUTABLE)
    # That environment has Rockwise's dependencies, whether or not it is active.
    set(Python3_EXECUTABLE "${installed}")
  else()
    set(Python3_FIND_STRATEGY LOCATION)
    find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter)
  endif()
  # The dependencies may be on PYTHONPATH too. It is remembered, since a build may run CMake again without it.
  if(DEFINED ENV{PYTHONPATH})
    set(_ROCKWISE_PYTHONPATH "$ENV{PYTHONPATH}" CACHE INTERNAL "")
  endif()
  string(JOIN ":" path "${root}" ${_ROCKWISE_PYTHONPATH})
  set(rockwise "${CMAKE_COMMAND}" -E env "PYTHONPATH=${path}" "${Python3_EXECUTABLE}" -P -m rockwise PARENT_SCOPE)
  # The build globs again, or it would still need a file that an upgrade has removed.
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS
       "${root}/rockwise/*.py" "${root}/rockwise/*.c" "${root}/rockwise/*.mlir")
  set(rockwise_sources "${sources}" PARENT_SCOPE)
endfunction()

# Only a header and a library are needed, so this asks for less than FindCUDAToolkit or HIP's own package would.
function(_rockwise_link_driver target vendor imported header)
  cmake_parse_arguments(PARSE_ARGV 4 driver "" "" "NAMES;ROOTS")
  if(TARGET ${imported})
    target_link_libraries(${target} PUBLIC ${imported})
    return()
  endif()
  find_path(ROCKWISE_${vendor}_INCLUDE_DIR ${header} HINTS ${driver_ROOTS} PATH_SUFFIXES include)
  find_library(ROCKWISE_${vendor}_LIBRARY NAMES ${driver_NAMES} PATHS ${driver_ROOTS}
               PATH_SUFFIXES lib64 lib lib64/stubs lib/stubs)
  if(NOT ROCKWISE_${vendor}_INCLUDE_DIR OR NOT ROCKWISE_${vendor}_LIBRARY)
    list(GET driver_NAMES 0 library)
    message(FATAL_ERROR "rockwise_add_kernel(${target}) needs ${header} and lib${library}. Add their prefix to "
                        "CMAKE_PREFIX_PATH, or set ROCKWISE_${vendor}_INCLUDE_DIR and ROCKWISE_${vendor}_LIBRARY.")
  endif()
  target_include_directories(${target} SYSTEM PUBLIC "${ROCKWISE_${vendor}_INCLUDE_DIR}")
  if(ROCKWISE_${vendor}_LIBRARY MATCHES "/stubs/[^/]*$")
    # By its full path, the folder of the stub would get into the program's search path.
    get_filename_component(stubs "${ROCKWISE_${vendor}_LIBRARY}" DIRECTORY)
    list(GET driver_NAMES 0 library)
    target_link_libraries(${target} PUBLIC "-L\"${stubs}\"" -l${library})
  else()
    target_link_libraries(${target} PUBLIC "${ROCKWISE_${vendor}_LIBRARY}")
  endif()
endfunction()

function(rockwise_add_kernel name)
  cmake_parse_arguments(PARSE_ARGV 1 given "" "ARCH;FILE" "KERNEL")
  if(NOT name MATCHES "^[A-Za-z][A-Za-z0-9_]*$")
    message(FATAL_ERROR
            "rockwise_add_kernel: '${name}' is no name for C: it takes a letter, then letters, digits and _")
  endif()
  if(DEFINED given_UNPARSED_ARGUMENTS OR NOT DEFINED given_ARCH
     OR (DEFINED given_FILE AND DEFINED given_KERNEL) OR NOT (DEFINED given_FILE OR DEFINED given_KERNEL))
    message(FATAL_ERROR "rockwise_add_kernel(${name}) takes ARCH, and then either KERNEL or FILE")
  endif()
  if(NOT CMAKE_C_COMPILER_LOADED AND NOT CMAKE_CXX_COMPILER_LOADED)
    message(FATAL_ERROR "rockwise_add_kernel(${name}) needs a project with the language C or CXX")
  endif()
  if(DEFINED given_FILE)
    get_filename_component(given_FILE "${given_FILE}" ABSOLUTE)
    set(given_KERNEL file "${given_FILE}")
  endif()

  _rockwise_find_python()
  set(folder "${CMAKE_CURRENT_BINARY_DIR}/rockwise_kernels/${name}")
  add_custom_command(
    OUTPUT "${folder}/${name}.c" "${folder}/${name}.h"
    COMMAND "${CMAKE_COMMAND}" -E make_directory "${folder}"
    COMMAND ${rockwise} gen ${given_KERNEL} --arch "${given_ARCH}" --emit c --name ${name} -o "${folder}/"
    DEPENDS ${given_FILE} ${rockwise_sources}
    COMMENT "Compiling the kernel ${name} for ${given_ARCH}"
    VERBATIM)
  add_library(${name} STATIC "${folder}/${name}.c" "${folder}/${name}.h")
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON UNITY_BUILD OFF)
  # With -I, a kernel named features or math would hide the system's header. nvcc passes -iquote on through a shell.
  set(is_nvcc "$<COMPILE_LANG_AND_ID:CUDA,NVIDIA>")
  target_compile_options(${name} INTERFACE "$<IF:${is_nvcc},-Xcompiler=-iquote\\\"${folder}\\\",-iquote${folder}>")
  if(CMAKE_C_COMPILER_LOADED)
    target_compile_features(${name} PRIVATE c_std_99)
  else()
    set_source_files_properties("${folder}/${name}.c" PROPERTIES LANGUAGE CXX)
    target_compile_features(${name} PRIVATE cxx_std_11)
  endif()

  find_package(Threads REQUIRED)
  target_link_libraries(${name} PRIVATE Threads::Threads)
  if(given_ARCH MATCHES "[gG][fF][xX]")
    _rockwise_link_driver(${name} HIP hip::host hip/hip_runtime_api.h NAMES amdhip64 ROOTS $ENV{ROCM_PATH} /opt/rocm)
    target_compile_definitions(${name} INTERFACE __HIP_PLATFORM_AMD__)
  else()
    _rockwise_link_driver(${name} CUDA CUDA::cuda_driver cuda.h NAMES cuda libcuda.so.1
                          ROOTS ${CUDAToolkit_ROOT} $ENV{CUDAToolkit_ROOT} $ENV{CUDA_PATH} /usr/local/cuda)
  endif()
endfunction()
