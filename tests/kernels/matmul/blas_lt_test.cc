#include "kernels/cuda/matmul/cublaslt/blas_lt.h"

#include <map>

#include "absl/status/status_matchers.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace kernelwire::cuda {
namespace {

using absl_testing::IsOkAndHolds;

TEST(BlasTypeTest, EightTypesMapAndEveryOtherNumberIsAnError) {
  const std::map<DataType, cudaDataType_t> mapped = {
      {DataType::kFloat32, CUDA_R_32F},     {DataType::kFloat16, CUDA_R_16F},
      {DataType::kBFloat16, CUDA_R_16BF},   {DataType::kFloat64, CUDA_R_64F},
      {DataType::kInt32, CUDA_R_32I},       {DataType::kInt8, CUDA_R_8I},
      {DataType::kFp8E4M3, CUDA_R_8F_E4M3}, {DataType::kFp8E5M2, CUDA_R_8F_E5M2}};
  for (int number = 0; number < 256; ++number) {
    const auto type = static_cast<DataType>(number);
    if (mapped.contains(type)) {
      EXPECT_THAT(BlasTypeOf(type), IsOkAndHolds(mapped.at(type)));
    } else {
      EXPECT_EQ(BlasTypeOf(type).status().code(), absl::StatusCode::kInvalidArgument) << number;
    }
  }
}

}  // namespace
}  // namespace kernelwire::cuda
