cmake_minimum_required(VERSION 3.28)
project(kernelwire VERSION 0.1.0 LANGUAGES CXX)

option(KERNELWIRE_CLIENT_ONLY "Build only the C++ client library, which needs no CUDA" OFF)

if(NOT KERNELWIRE_CLIENT_ONLY)
  set(CMAKE_CUDA_ARCHITECTURES OFF) # Each kernel file says its own; see kernels/CMakeLists.txt.
  enable_language(CUDA)
endif()

include(cmake/settings.cmake)
include(cmake/sanitizers/sanitizers.cmake)
include(cmake/targets.cmake)

find_package(absl CONFIG REQUIRED)
find_package(Protobuf CONFIG REQUIRED)
find_package(gRPC CONFIG REQUIRED)
find_package(OpenSSL REQUIRED)

if(KERNELWIRE_CLIENT_ONLY)
  foreach(folder cmake/precompiled base proto graph formats/graphs)
    add_subdirectory(${folder} EXCLUDE_FROM_ALL)
  endforeach()
  add_subdirectory(client/cpp)
else()
  find_package(nlohmann_json CONFIG REQUIRED)
  set(BLA_VENDOR OpenBLAS)
  find_package(BLAS REQUIRED)
  set(CUDAToolkit_rt_LIBRARY rt) # The compiler finds it in its sysroot, where CMake does not look.
  find_package(CUDAToolkit REQUIRED)
  find_package(NvidiaCutlass CONFIG REQUIRED)
  find_package(GTest CONFIG REQUIRED)

  foreach(folder cmake/precompiled base proto graph formats/graphs formats/tensors
                 kernels server client tests bench)
    add_subdirectory(${folder})
  endforeach()
endif()

include(cmake/package/install.cmake)
