kernelwire_library(kernels_cpu HEADERS basics
  SOURCES cpu/*.cc
  DEPS absl::synchronization BLAS::BLAS)

kernelwire_library(kernels_cuda HEADERS basics
  SOURCES cuda/*.cc cuda/*.cu
  DEPS absl::statusor absl::status_macros absl::strings CUDA::cudart_static)
target_link_libraries(kernelwire_kernels_cuda PRIVATE nvidia::cutlass::cutlass)
set_property(SOURCE cuda/matmul/cublaslt/blas_lt.cc
  PROPERTY COMPILE_DEFINITIONS KERNELWIRE_CUDA_LIBRARY_DIR="${CUDAToolkit_LIBRARY_DIR}")

# Kernels in a hopper/ folder use sm_90a's own instructions. The others get machine code for
# every family from Ampere to Blackwell, and PTX for later ones, from one pass of the front end.
set(KERNELWIRE_GPU_CODE "sm_80,sm_90,sm_100,sm_120,compute_80" CACHE STRING
  "The code that the portable kernels get. Only your own GPU's builds three times as fast.")
get_target_property(portable kernelwire_kernels_cuda SOURCES)
list(FILTER portable INCLUDE REGEX "\\.cu$")
set(hopper ${portable})
list(FILTER hopper INCLUDE REGEX "/hopper/")
list(FILTER portable EXCLUDE REGEX "/hopper/")
set_property(SOURCE ${portable} PROPERTY COMPILE_OPTIONS "-arch=compute_80;-code=${KERNELWIRE_GPU_CODE}")
# Some get a second pass for sm_90, where they use dependent launch and clusters.
list(FILTER portable INCLUDE REGEX "/(elementwise|indexing|rowwise|matmul/portable)/")
string(REPLACE "," ";" codes ${KERNELWIRE_GPU_CODE})
list(TRANSFORM codes PREPEND "-gencode=arch=compute_80,code=")
list(TRANSFORM codes REPLACE "compute_80,code=sm_90$" "compute_90,code=sm_90")
set_property(SOURCE ${portable} PROPERTY COMPILE_OPTIONS ${codes})
set_property(SOURCE ${hopper} PROPERTY COMPILE_OPTIONS "-gencode=arch=compute_90a,code=sm_90a")
# Spilling registers is an error.
set_property(SOURCE ${hopper} APPEND PROPERTY COMPILE_OPTIONS -Xptxas=-warn-spills)
