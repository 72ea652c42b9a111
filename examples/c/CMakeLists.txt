# cmake -S examples/c -B build -DRockwise_DIR="$(rockwise cmake-dir)" && cmake --build build && build/classifier
cmake_minimum_required(VERSION 3.20)
project(classifier LANGUAGES C)

set(ARCH sm_90a CACHE STRING "The NVIDIA arch to compile for: see `rockwise archs`")

find_package(Rockwise REQUIRED)
rockwise_add_kernel(logits ARCH ${ARCH} KERNEL gemm -n 64 -k 512 -t bf16 --b-layout nk --out-dtype f32)
rockwise_add_kernel(softmax ARCH ${ARCH} KERNEL softmax --shape ?x64 -t f32)

add_executable(classifier classifier.c)
target_link_libraries(classifier PRIVATE logits softmax m)
