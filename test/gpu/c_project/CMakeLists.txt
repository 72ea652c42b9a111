cmake_minimum_required(VERSION 3.20)
project(products LANGUAGES C)

find_package(Rockwise REQUIRED)
set(problem gemm -t f16 --b-layout nk --out-dtype f32)
rockwise_add_kernel(whole ARCH sm_90a KERNEL ${problem})
rockwise_add_kernel(split ARCH sm_90a KERNEL ${problem} --config split_k=3)
rockwise_add_kernel(older ARCH sm_80 KERNEL ${problem} --config split_k=2) # The driver compiles its PTX.

foreach(kernel whole split older)
  add_executable(run_${kernel} products.c)
  target_compile_definitions(run_${kernel} PRIVATE KERNEL=${kernel})
  target_link_libraries(run_${kernel} PRIVATE whole split older)
endforeach()
